#include "nodes/spread_checkpoint.h"

#include "base/log.h"
#include "base/text.h"
#include "engine/scratch.h"
#include "format/deltas.h"
#include "format/manifest.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "restore/native_source.h"
#include "save/earlier_files.h"

namespace torchcairn {
namespace {

// In one round, each node that has the manifest passes it on to this many.
constexpr int kManifestFanOut = 8;

// A file's name starts with the id of its save.
std::string name_under(const std::string& save_id, const std::string& name) {
  return save_id + name.substr(save_id.size());
}

// What cannot be read is left out, for another node to send.
void link_tree(const Location& from, const Location& to) {
  make_directories(to);
  std::vector<FileInfo> entries;
  Failure::of([&] { entries = from.list(); });
  for (const FileInfo& entry : entries) {
    const Location original = from / entry.name;
    const Location twin = to / entry.name;
    if (entry.is_directory) {
      link_tree(original, twin);
    } else if (!to.fs().link(original.path(), twin.path()) &&
               !Failure::of([&] { stream_file(*original.open(), [](auto) {}); })) {
      copy_file(original, limited_to(twin, audience_of(original)));
    }
  }
}

// Each order is [a file's name, its contents if it is a data file].
void copy_files(const Location& from, SaveTarget& target, const std::string& save_id,
                const Value::List& orders, const std::string& to_reuse, const IoOptions& io) {
  const Location to = directory_of_save(target.directory_for(save_id), save_id);
  const auto earlier = to_reuse.empty() || orders.empty()
                           ? std::nullopt
                           : EarlierFiles::of(to.directory() / to_reuse);
  parallel_for(
      orders.size(), Workload::plan_writing(io, to.fs().traits()).threads, [&](size_t i, size_t) {
        const std::string& name = orders[i].as_list().at(0).as_string();
        const Location original = from / name;
        const Location place = target.only_file(save_id).value_or(to / name_under(save_id, name));
        const Location parent = place.directory();
        make_directories(parent);
        const Location copy = limited_to(place, audience_of(original));
        if (!earlier || !earlier->pass_on(orders[i].as_list().at(1).as_string(), copy))
          copy_file(original, copy);
        if (parent.path() != to.path()) to.fs().sync_directory(parent.path());
      });
}

std::map<std::string, std::string> contents_by_name(const FileTable& table) {
  std::map<std::string, std::string> contents;
  for (const DataFile& file : table.files) contents[file.name] = file.contents();
  return contents;
}

GroupOperation reading_of(const std::string& name, const RestoreOptions& options) {
  return {options.group, "reading of " + name, options.timeout};
}

// Has `work` use a directory of links to the checkpoint's files on each node.
void with_links(const Nodes& nodes, const std::string& name, GroupOperation linking,
                const std::function<void(SpreadCheckpoint)>& work) {
  const bool acts_for_node = nodes.map.is_first(linking.rank());
  const auto draw = [&] { return formatted("{}.reading-{}", name, random_hex(8)); };
  const Location links = nodes.directory / linking.from_first(Round::kMore, draw).as_string();
  const std::optional<Failure> failure = Failure::of([&] {
    linking.all(Round::kLast, [&] {
      if (acts_for_node) link_tree(nodes.directory / name, links);
    });
    work(SpreadCheckpoint(nodes, links.name()));
  });
  if (acts_for_node) Failure::of([&] { remove_tree(links); });
  if (failure) failure->raise();
}

}  // namespace

void SpreadCheckpoint::replicate(GroupOperation& operation, const Manifest* manifest, int copies,
                                 const std::string& to_reuse) {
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
  if (!to_reuse.empty() && std::min(copies, map.count()) > 1)
    link_instead(operation, manifest, nodes_.directory / to_reuse, data);
  std::vector<bool> has_manifest(map.count());
  ship_files(operation, nodes_.transport, directory_, [&] {
    if (!data.empty()) return std::exchange(data, {});
    if (!has_manifest[0]) {
      write_file(directory_ / kManifestName, encode_manifest(*manifest));
      directory_.fs().sync_directory(directory_.path());
      has_manifest[0] = true;
    }
    return pass_manifest_on(has_manifest, (directory_ / kManifestName).open()->size());
  });
}

// Takes out of rank 0's shipments those whose receivers have found the file in `earlier`.
void SpreadCheckpoint::link_instead(GroupOperation& operation, const Manifest* manifest,
                                    const Location& earlier, Shipments& data) {
  std::vector<Value::Items> arriving(operation.size());
  const auto list_arrivals = [&] {
    std::map<std::string, std::string> contents = contents_by_name(manifest->table);
    for (const Shipment& it : data) arriving[it.to].emplace_back(it.name, contents[it.name]);
    return Value();
  };
  const auto own = operation.exchange<Value, Value>(
      Round::kMore, {.offer = [] { return Value(); },
                     .decide = list_arrivals,
                     .reply_to = [&](int rank) { return Value::dict(std::move(arriving[rank])); }});
  const auto link = [&] {
    Value::List linked;
    const auto files = own.items().empty() ? std::nullopt : EarlierFiles::of(earlier);
    make_directories(directory_);
    for (const auto& [name, contents] : own.items()) {
      if (files && files->pass_on(contents.as_string(), directory_ / name))
        linked.emplace_back(name);
    }
    return Value::list(std::move(linked));
  };
  std::set<std::pair<int, std::string>> linked;
  const auto take = [&](int rank, const Value& names) {
    for (const Value& name : names.as_list()) linked.emplace(rank, name.as_string());
  };
  operation.exchange<Value, Value>(Round::kMore, {.offer = link, .take = take});
  std::erase_if(data, [&](const Shipment& it) { return linked.contains({it.to, it.name}); });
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
  ship_files(operation, nodes_.transport, directory_,
             [&] { return pass_manifest_on(has_it, size); });
  return true;
}

bool SpreadCheckpoint::survey(GroupOperation& operation, CheckDepth depth) {
  if (!share_manifest(operation)) return false;
  const NodeMap& map = nodes_.map;
  const int rank = operation.rank();
  FoundFiles own;
  const auto look = [&] {
    if (rank == 0) {
      ManifestReader manifest(directory_);
      files_ = stored_files(manifest.summary().save_id, manifest.table());
      holders_.assign(files_.size(), {});
    }
    const auto is_own = [&](uint32_t file) { return map.rank_on(map.node_of(rank), file) == rank; };
    own = find_node_files(directory_, is_own, depth, nodes_.io);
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
      log_warning(formatted("passing over the copy of {} below {}, which is damaged or unreadable",
                            quote(file.name()), nodes_.directory.quoted()));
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

void SpreadCheckpoint::fetch(GroupOperation& operation, const std::function<ReadPlan()>& needs) {
  fetch_files(operation, [&] { return NativeSource(directory_).files_for(needs()); });
}

void SpreadCheckpoint::fetch_files(GroupOperation& operation,
                                   const std::function<std::set<uint32_t>()>& needs) {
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
      Round::kMore, {.offer = [&] { return Value::list_of(needs()); },
                     .take = take,
                     .decide = [&] { return !batch.empty(); }});
  if (!is_any.as_bool()) return;
  ship_files(operation, nodes_.transport, directory_, [&] { return std::exchange(batch, {}); });
  for (const auto& [node, file] : arriving) holders_[file].push_back(node);
}

std::optional<Restored> SpreadCheckpoint::restore(const std::function<const LiveState&()>& describe,
                                                  RestoreRequest request) {
  const auto together = [&](const std::function<bool(GroupOperation&)>& work) {
    GroupOperation operation(request.options.group, "fetching of " + directory_.name(),
                             request.options.timeout);
    const bool result = work(operation);
    operation.all(Round::kLast, [] {});
    return result;
  };
  if (!together([&](GroupOperation& it) { return survey(it, CheckDepth::kSizes); }))
    return std::nullopt;

  request.fetch = std::bind_front(&SpreadCheckpoint::fetch, this);
  const auto attempt = [&] {
    return restore_state([&] { return std::make_shared<NativeSource>(directory_); }, describe,
                         request);
  };
  try {
    return attempt();
  } catch (const CheckpointError& error) {
    const bool may_be_a_bad_copy =
        error.kind() == ErrorKind::kCorruption || error.kind() == ErrorKind::kStorage;
    if (!may_be_a_bad_copy || !together([&](GroupOperation& it) { return is_sound(it); })) throw;
  }
  try {
    return attempt();
  } catch (const CorruptionError&) {
    // The match itself reads tensors that are tied or that overlap, before anything is fetched.
    together([&](GroupOperation& it) {
      fetch(it, [&] { return ReadPlan::of_everything(NativeSource(directory_).graph_by_rank()); });
      return true;
    });
  }
  return attempt();
}

std::optional<ShownFiles> SpreadCheckpoint::show(const FileRequest& request,
                                                 GroupOperation operation) {
  const auto needs = [&] {
    const FileTable table = ManifestReader(directory_).table();
    std::set<uint32_t> files;
    for (uint32_t file = 0; file < table.files.size() + table.assets.size(); ++file) {
      if (file >= table.files.size() ||
          (request.wants_data && !table.files[file].exposed_as.empty()))
        files.insert(file);
    }
    return files;
  };
  const bool is_whole =
      survey(operation, request.wants_data ? CheckDepth::kContents : CheckDepth::kAssets);
  if (is_whole) fetch_files(operation, needs);
  std::optional<ShownFiles> shown;
  operation.all(Round::kLast, [&] {
    if (is_whole) shown = copy_library_files(directory_, request, /*is_sound=*/true);
  });
  return shown;
}

// On the nodes every step is whole. The target says which half of an anchor it wants.
Manifest SpreadCheckpoint::manifest_for(SaveTarget& target) const {
  Manifest manifest = ManifestReader(directory_).read_all();
  std::optional<DeltaSummary>& delta = manifest.summary.delta;
  if (!delta) return manifest;
  DeltaSummary offer = *delta;
  if (!carries_all(manifest)) offer.delta_bytes = offer.whole_bytes;
  const uint64_t carried_bytes = delta->delta_bytes;
  delta = target.plan_delta(offer).delta;
  if (delta) delta->delta_bytes = carried_bytes;
  if (!delta) drop_deltas(manifest);
  if (manifest.summary.needs_base()) keep_only_deltas(manifest);
  return manifest;
}

bool SpreadCheckpoint::copy_to(SaveTarget& target, GroupOperation& operation) {
  std::string save_id;
  std::string to_reuse;
  Manifest manifest;
  std::vector<Value::List> shares(operation.size());
  const auto share_out = [&] {
    save_id = target.begin();
    manifest = manifest_for(target);
    to_reuse = target.to_reuse();
    std::map<std::string, std::string> contents = contents_by_name(manifest.table);
    const size_t first_asset = files_.size() - manifest.table.assets.size();
    for (uint32_t file = 0; file < files_.size(); ++file) {
      const std::string& name = files_[file].name;
      if (file >= first_asset || contents.contains(name))
        shares[choose_reader(file)].push_back(Value::list({name, contents[name]}));
    }
    return Value();
  };
  const auto share_of = [&](int rank) {
    return Value::list({save_id, Value::list(std::move(shares[rank])), to_reuse});
  };
  const auto orders = operation.exchange<Value, Value>(
      Round::kMore, {.offer = [] { return Value(); }, .decide = share_out, .reply_to = share_of});
  save_id = orders.as_list().at(0).as_string();

  const auto copy = [&] {
    try {
      target.before_writing();
      copy_files(directory_, target, save_id, orders.as_list().at(1).as_list(),
                 orders.as_list().at(2).as_string(), nodes_.io);
    } catch (const NotFoundError&) {
      target.explain_loss();
      throw;
    }
    return Value();
  };
  const auto commit = [&] {
    manifest.summary.save_id = save_id;
    for (DataFile& file : manifest.table.files) file.name = name_under(save_id, file.name);
    return target.commit(manifest, operation.size());
  };
  return operation.exchange<Value, Value>(Round::kLast, {.offer = copy, .decide = commit})
      .as_bool();
}

std::optional<Restored> restore_from_nodes(const Nodes& nodes, const std::string& name,
                                           const std::function<const LiveState&()>& describe,
                                           const RestoreRequest& request) {
  std::optional<Restored> restored;
  with_links(nodes, name, reading_of(name, request.options), [&](SpreadCheckpoint links) {
    restored = links.restore(describe, request);
    // A child that is attached later still reads from it.
    if (!restored) return;
    reading_of(name, request.options).all(Round::kLast, [&] {
      Failure::of([&] { restored->source->hold(); });
    });
  });
  return restored;
}

std::optional<ShownFiles> show_from_nodes(const Nodes& nodes, const std::string& name,
                                          const FileRequest& request,
                                          const RestoreOptions& options) {
  std::optional<ShownFiles> shown;
  with_links(nodes, name, reading_of(name, options), [&](SpreadCheckpoint links) {
    shown = links.show(request, reading_of(name, options));
  });
  return shown;
}

}  // namespace torchcairn
