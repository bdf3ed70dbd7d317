#include "nodes/spread_checkpoint.h"

#include "base/log.h"
#include "base/text.h"
#include "engine/scratch.h"
#include "format/manifest.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "layout/sharding.h"

namespace torchcairn {
namespace {

// In one round, each node that has the manifest passes it on to this many.
constexpr int kManifestFanOut = 8;

// A file's name starts with the id of its save.
std::string name_under(const std::string& save_id, const std::string& name) {
  return save_id + name.substr(save_id.size());
}

// Pending keys are read when a child is attached, and by then no other rank is there to help.
void ask_for_unread(const Restored& restored, const IoOptions& io) {
  const std::vector<TensorSpec>& tensors = restored.source->graph_by_rank().tensors;
  std::vector<ReadRequest> requests;
  for (TensorId tensor = 0; tensor < tensors.size(); ++tensor)
    requests.push_back({tensor, "", nullptr, whole_blocks(tensors[tensor].shape)});
  for (const TensorRead& read : restored.reads) requests[read.saved].blocks.clear();
  Failure::of([&] { restored.source->prepare(requests, io); });
}

void copy_files(const Location& from, const Location& to, const std::string& save_id,
                const Value::List& names, const IoOptions& io) {
  parallel_for(names.size(), Workload::plan_writing(io, to.fs().traits()).threads,
               [&](size_t i, size_t) {
                 const Location copy = to / name_under(save_id, names[i].as_string());
                 const Location parent = copy.directory();
                 make_directories(parent);
                 const Location original = from / names[i].as_string();
                 copy_file(original, limited_to(copy, audience_of(original)));
                 if (parent.path() != to.path()) to.fs().sync_directory(parent.path());
               });
}

}  // namespace

void SpreadCheckpoint::replicate(GroupOperation& operation, const Manifest* manifest, int copies) {
  const NodeMap& map = nodes_.map;
  Shipments data;
  if (manifest != nullptr) {
    const std::vector<StoredFile> files = stored_files(manifest->summary.save_id, manifest->table);
    for (size_t i = 0; i < files.size(); ++i) {
      const int writer = i < manifest->table.files.size() ? writer_of(files[i].name) : 0;
      const int home = map.node_of(writer);
      const size_t place =
          std::ranges::find(map.ranks_on(home), writer) - map.ranks_on(home).begin();
      for (int copy = 1; copy < std::min(copies, map.count()); ++copy) {
        data.push_back({writer, map.rank_on((home + copy) % map.count(), place), files[i].name,
                        files[i].size});
      }
    }
  }
  std::vector<bool> has_manifest(map.count());
  deliver_files(operation, nodes_.transport, directory_, [&] {
    if (!data.empty()) return std::exchange(data, {});
    if (!has_manifest[0]) {
      write_file(directory_ / kManifestName, encode_manifest(*manifest));
      directory_.fs().sync_directory(directory_.path());
      has_manifest[0] = true;
    }
    return pass_manifest_on(has_manifest, (directory_ / kManifestName).open()->size());
  });
}

Shipments SpreadCheckpoint::pass_manifest_on(std::vector<bool>& has_it, uint64_t size) const {
  const NodeMap& map = nodes_.map;
  std::vector<int> sources;
  for (int node = 0; node < map.count(); ++node) {
    if (has_it[node]) sources.push_back(node);
  }
  Shipments batch;
  for (int node = 0; node < map.count() && batch.size() < sources.size() * kManifestFanOut;
       ++node) {
    if (has_it[node]) continue;
    batch.push_back({map.rank_on(sources[batch.size() % sources.size()], 0), map.rank_on(node, 0),
                     std::string(kManifestName), size});
    has_it[node] = true;
  }
  return batch;
}

bool SpreadCheckpoint::share_manifest(GroupOperation& operation) {
  const NodeMap& map = nodes_.map;
  std::vector<bool> has_it(map.count());
  uint64_t size = 0;
  const auto own_size = [&] {
    const bool offers = map.is_first(operation.rank()) && has_sound_manifest(directory_);
    return Value(offers ? (directory_ / kManifestName).open()->size() : 0);
  };
  const auto take = [&](int rank, const Value& offered) {
    if (offered.as_int() == 0) return;
    has_it[map.node_of(rank)] = true;
    size = offered.as_int();
  };
  const auto is_anywhere = operation.exchange<Value, Value>(
      Round::kMore, {.offer = own_size, .take = take, .decide = [&] { return size > 0; }});
  if (!is_anywhere.as_bool()) return false;
  deliver_files(operation, nodes_.transport, directory_,
                [&] { return pass_manifest_on(has_it, size); });
  return true;
}

bool SpreadCheckpoint::survey(GroupOperation& operation, Scrutiny scrutiny) {
  if (!share_manifest(operation)) return false;
  const NodeMap& map = nodes_.map;
  const int rank = operation.rank();
  Holdings own;
  const auto look = [&] {
    if (rank == 0) {
      ManifestReader manifest(directory_);
      files_ = stored_files(manifest.summary().save_id, manifest.table());
      holders_.assign(files_.size(), {});
    }
    const auto is_own = [&](uint32_t file) { return map.rank_on(map.node_of(rank), file) == rank; };
    own = find_holdings(directory_, is_own, scrutiny, nodes_.io);
    return Value::list_of(own.sound);
  };
  const auto take = [&](int from, const Value& files) {
    for (const Value& file : files.as_list())
      holders_.at(file.as_int()).push_back(map.node_of(from));
  };
  const auto is_whole = [&] { return std::ranges::none_of(holders_, &std::vector<int>::empty); };
  const auto verdict = operation.exchange<Value, Value>(
      Round::kMore, {.offer = look, .take = take, .decide = is_whole});
  if (!verdict.as_bool()) return false;
  operation.all(Round::kMore, [&] {
    for (const Location& file : own.damaged) {
      log_warning(formatted("dropping this node's copy {}, which is damaged", file.quoted()));
      file.fs().remove(file.path());
    }
  });
  return true;
}

int SpreadCheckpoint::choose_reader(uint32_t file) {
  const int node =
      std::ranges::min(holders_.at(file), {}, [&](int it) { return bytes_by_node_[it]; });
  bytes_by_node_[node] += files_[file].size;
  return nodes_.map.rank_on(node, files_by_node_[node]++);
}

bool SpreadCheckpoint::fetch(GroupOperation& operation, const std::set<uint32_t>& wanted) {
  Shipments batch;
  std::set<std::pair<int, uint32_t>> arriving;
  const auto take = [&](int rank, const Value& files) {
    const int node = nodes_.map.node_of(rank);
    for (const Value& it : files.as_list()) {
      const auto file = static_cast<uint32_t>(it.as_int());
      // A file that has gone since the survey is left to the next one.
      if (std::ranges::count(holders_.at(file), node) > 0 || !arriving.emplace(node, file).second)
        continue;
      // The node's ranks take turns, since as a rule all of them want the same.
      batch.push_back({choose_reader(file), nodes_.map.rank_on(node, batch.size()),
                       files_[file].name, files_[file].size});
    }
  };
  const auto is_any = operation.exchange<Value, Value>(
      Round::kMore, {.offer = [&] { return Value::list_of(wanted); },
                     .take = take,
                     .decide = [&] { return !batch.empty(); }});
  if (!is_any.as_bool()) return false;
  deliver_files(operation, nodes_.transport, directory_, [&] { return std::exchange(batch, {}); });
  for (const auto& [node, file] : arriving) holders_[file].push_back(node);
  return true;
}

// Only the match tells which files a rank needs. So an attempt that lacks some ends before it has
// changed anything, and the next starts once they are here.
std::optional<Restored> SpreadCheckpoint::restore(const std::function<const LiveState&()>& describe,
                                                  const RestoreRequest& request) {
  const auto together = [&](const std::function<bool(GroupOperation&)>& work) {
    GroupOperation operation(request.options.group, "fetching of " + directory_.name(),
                             request.options.timeout);
    const bool result = work(operation);
    operation.all(Round::kLast, [] {});
    return result;
  };
  if (!together([&](GroupOperation& it) { return survey(it, Scrutiny::kSizes); }))
    return std::nullopt;

  const auto wanted = std::make_shared<std::set<uint32_t>>();
  const auto open = [&] { return source_that_asks(directory_, wanted); };
  for (bool has_read_all = false;; wanted->clear()) {
    try {
      Restored restored = restore_state(open, describe, request);
      if (!restored.status.pending.empty()) ask_for_unread(restored, request.options.io);
      together([&](GroupOperation& it) { return fetch(it, *wanted); });
      return restored;
    } catch (const CorruptionError&) {
      const auto mend = [&](GroupOperation& it) {
        return fetch(it, *wanted) ||
               (!std::exchange(has_read_all, true) && survey(it, Scrutiny::kContents));
      };
      if (!together(mend)) throw;
    }
  }
}

void SpreadCheckpoint::copy_to(SaveTarget& target, GroupOperation operation) {
  const bool is_whole = survey(operation, Scrutiny::kContents);
  std::string save_id;
  std::vector<Value::List> shares(operation.size());
  const auto share_out = [&] {
    if (!is_whole) {
      throw CorruptionError(
          formatted("some file of {} is missing or damaged on every node", directory_.quoted()));
    }
    for (uint32_t file = 0; file < files_.size(); ++file)
      shares[choose_reader(file)].emplace_back(files_[file].name);
    return Value(save_id = target.begin());
  };
  const auto share_of = [&](int rank) {
    return Value::list({save_id, Value::list(std::move(shares[rank]))});
  };
  const auto orders = operation.exchange<Value, Value>(
      Round::kMore, {.offer = [] { return Value(); }, .decide = share_out, .reply_to = share_of});
  save_id = orders.as_list().at(0).as_string();

  const auto copy = [&] {
    target.before_writing();
    try {
      copy_files(directory_, directory_of_save(target.directory_for(save_id), save_id), save_id,
                 orders.as_list().at(1).as_list(), nodes_.io);
    } catch (const NotFoundError&) {
      target.explain_loss();
      throw;
    }
    return Value();
  };
  const auto commit = [&] {
    Manifest manifest = ManifestReader(directory_).read_all();
    manifest.summary.save_id = save_id;
    for (DataFile& file : manifest.table.files) file.name = name_under(save_id, file.name);
    return target.commit(manifest, operation.size());
  };
  if (operation.exchange<Value, Value>(Round::kLast, {.offer = copy, .decide = commit}).as_bool())
    target.follow_up(std::move(operation));
}

}  // namespace torchcairn
