#include "checkpoint/save_stages.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "base/text.h"
#include "checkpoint/outline.h"
#include "checkpoint/reuse.h"
#include "engine/writer.h"
#include "format/assets.h"
#include "format/exposure.h"
#include "format/names.h"
#include "graph/exclusion.h"
#include "storage/temporary_directory.h"

namespace torchcairn {
namespace {

// For the ranks to compare. A path that cannot be resolved fails later, on all of them.
std::string topic_for(const std::string& path) {
  try {
    return "save to " + Location::resolve(path).quoted();
  } catch (const CheckpointError&) {
    return "save";
  }
}

PendingCommit begin_commit(SavePlan plan, SaveTarget& target, const SaveOptions& options) {
  plan.begin(options);
  std::map<std::string, Asset> assets = options.assets;
  std::optional<TemporaryDirectory> scratch;
  if (options.write_assets) {
    options.write_assets(scratch.emplace().path());
    assets[""] = Asset::file(scratch->path());
  }
  PendingCommit pending{std::move(plan), target.begin()};
  try {
    pending.assets =
        write_assets(target.directory_for(pending.save_id) / assets_name(pending.save_id), assets);
  } catch (const NotFoundError&) {
    target.explain_loss();
    throw;
  }
  std::vector<std::string> exposed;
  for (const auto& [name, key] : options.safetensors) exposed.push_back(name);
  for (const AssetFile& asset : pending.assets) {
    if (options.expose_assets) exposed.push_back(asset.name);
  }
  check_exposed_names(exposed);
  return pending;
}

// A duty names only a box. Its slice also says where that box lies in memory. The duties are in the
// order of their holdings.
std::vector<TensorSlice> slices_for(const std::vector<Duty>& duties, std::vector<TensorSlice> held,
                                    const std::vector<PlainFile>& plain_files) {
  std::set<TensorId> plain;
  for (const PlainFile& file : plain_files) {
    for (const PlainFile::Tensor& tensor : file.tensors) plain.insert(tensor.id);
  }
  std::vector<TensorSlice> slices;
  slices.reserve(duties.size());
  for (const Duty& duty : duties) {
    TensorSlice& source = held.at(duty.holding);
    const bool is_only =
        duty.box == source.box && (&duty == &duties.back() || (&duty + 1)->holding != duty.holding);
    TensorSlice& slice =
        slices.emplace_back(is_only ? std::move(source) : source.narrowed(duty.box));
    slice.tensor = duty.tensor;
    slice.stored_dtype = duty.stored_dtype;
    slice.is_for_plain_file = plain.contains(duty.tensor);
  }
  return slices;
}

const std::vector<PlainFile>& plain_files_of(const std::optional<PendingCommit>& pending) {
  static const std::vector<PlainFile> kNone;
  return pending ? pending->plan.plain_files : kNone;
}

// Once this returns, the files are rank 0's to commit or to remove.
Report write_files(PlannedSave& save) {
  const SaveRequest& request = save.request;
  const int rank = save.operation.rank();
  request.target->before_writing();
  DataWriter writer(save.directory, save.save_id, rank, request.options.io);
  try {
    // On a disk of this node's own there is no directory yet, and rank 0 will say what is wrong.
    if (rank != 0) make_directories(save.directory);
    std::vector<TensorSlice> whole_slices;
    std::ranges::copy_if(save.slices, std::back_inserter(whole_slices),
                         &TensorSlice::is_for_plain_file);
    std::erase_if(save.slices, std::mem_fn(&TensorSlice::is_for_plain_file));
    std::vector<std::vector<TensorSlice>> batches(1);
    batches[0] = cut_into_pieces(std::move(save.slices));
    if (request.reuse) {
      batches = reuse_unchanged(request.previous, rank, std::move(batches[0]), writer,
                                request.options.io);
    }
    writer.write(batches, plain_files_of(save.pending), whole_slices);
  } catch (const NotFoundError&) {
    writer.discard();
    request.target->explain_loss();
    throw;
  } catch (...) {
    writer.discard();
    throw;
  }
  return writer.take_report();
}

// Says whether the target has more to do.
bool commit(PlannedSave& save, Manifest& manifest) {
  manifest.summary.save_id = save.save_id;
  manifest.table.assets = std::move(save.pending->assets);
  return save.request.target->commit(manifest, save.operation.size());
}

// A failure of the snapshot takes the place of writing, so that the other ranks hear of it.
void finish(PlannedSave& save, const std::exception_ptr& failure) {
  const auto write = [&] {
    if (failure) std::rethrow_exception(failure);
    return write_files(save);
  };
  const auto is_more_to_do = save.operation.exchange<Report, Value>(
      Round::kLast,
      {.offer = write,
       .take = [&](int, Report report) { save.pending->plan.add_report(std::move(report)); },
       .decide = [&] { return commit(save, save.pending->plan.finish()); }});
  if (save.pending && !save.pending->plan.contributions.empty())
    save.known->whole.emplace(std::move(save.pending->plan)).keep_outline();
  keep_known_plan(save.operation.rank(), std::move(save.known));
  if (is_more_to_do.as_bool()) save.request.target->follow_up(std::move(save.operation));
}

// One rank's side of the rounds that end in a plan.
class Planning {
 public:
  explicit Planning(SaveRequest request)
      : request_(std::move(request)),
        operation_(request_.options.group, topic_for(request_.path), request_.options.timeout) {}

  PlannedSave run() && {
    std::optional<std::string> save_id = repeat_plan();
    if (!save_id) save_id = make_plan();
    state_.live.graph.nodes = std::vector<Node>();
    std::vector<TensorSlice> slices =
        slices_for(known_->duties, std::move(state_.held), plain_files_of(pending_));
    Location directory = request_.target->directory_for(*save_id);
    return {.request = std::move(request_),
            .operation = std::move(operation_),
            .directory = std::move(directory),
            .save_id = std::move(*save_id),
            .slices = std::move(slices),
            .state = std::move(state_),
            .known = std::move(known_),
            .pending = std::move(pending_)};
  }

 private:
  Value describe_and_propose() {
    const SaveOptions& options = request_.options;
    LiveState described = std::exchange(request_.describe, nullptr)();
    if (!request_.target) {
      request_.target = std::make_shared<SharedDirectory>(Location::resolve(request_.path), options,
                                                          request_.recorder, stopwatch_);
    }
    // Under a group, another rank may have the key.
    if (!options.exclude.empty() && operation_.size() == 1) {
      const auto entries = walk_keys(described.graph, {.choose_rank = own_rank});
      warn_of_idle_exclusions(options.exclude, {&entries});
    }
    cut_excluded(described.graph, options.exclude);
    const std::string outline = outline_of(described, options, operation_.size());
    known_ = take_known_plan(operation_.rank(), outline);
    if (!known_) known_ = std::make_unique<KnownPlan>(outline);
    state_ = hold_state(std::move(described), known_->entries, options, operation_.size());
    known_->entries = state_.entries;
    return propose_repeat(*known_, state_);
  }

  // These two return the id of the save.
  std::optional<std::string> repeat_plan() {
    Repetition repetition;
    const auto decide = [&]() -> Value {
      std::optional<SavePlan> plan = std::exchange(known_->whole, std::nullopt);
      if (!plan || !repetition.is_possible()) return {};
      return begin(std::move(*plan));
    };
    const auto save_id = operation_.exchange<Value, Value>(
        Round::kMore,
        {.offer = [&] { return describe_and_propose(); },
         .take = [&](int rank, const Value& it) { repetition.add(*known_, rank, it); },
         .decide = decide});
    return save_id.is_none() ? std::nullopt : std::optional(save_id.as_string());
  }

  std::string make_plan() {
    SavePlanner planner(operation_.size());
    const auto plan = [&] { return Orders{begin(std::move(planner).plan(request_.options)), {}}; };
    const auto orders_for = [&](int rank) {
      return Orders{pending_->save_id, std::move(pending_->plan.duties[rank])};
    };
    auto orders = operation_.exchange<Offer, Orders>(
        Round::kMore, {.offer = [&] { return take_offer(state_); },
                       .take = [&](int rank, const Offer& it) { planner.add_offer(rank, it); },
                       .decide = plan,
                       .reply_to = orders_for});
    known_->duties = std::move(orders.duties);
    return known_->id = orders.save_id;
  }

  std::string begin(SavePlan plan) {
    pending_ = begin_commit(std::move(plan), *request_.target, request_.options);
    return pending_->save_id;
  }

  SaveRequest request_;
  GroupOperation operation_;
  Stopwatch stopwatch_;
  OfferedState state_;
  std::unique_ptr<KnownPlan> known_;
  std::optional<PendingCommit> pending_;
};

}  // namespace

PlannedSave plan_save(SaveRequest request) { return Planning(std::move(request)).run(); }

void write_and_commit(PlannedSave save) { finish(save, nullptr); }

void write_and_commit(CopiedSave save) {
  save.keep_failure([&] { save.snapshot_->point_at_copies(); });
  finish(save.save_, save.failure_);
}

CopiedSave::CopiedSave(PlannedSave save, SnapshotMemory& memory) : save_(std::move(save)) {
  keep_failure([&] {
    const SaveOptions& options = save_.request.options;
    size_t threads = Workload::plan(options.io, {}).threads;
    // An overlapped copy that took every core would hold up the very thread that it is to free.
    if (options.overlap) threads = std::clamp<size_t>(available_cores() - 1, 1, threads);
    snapshot_ =
        std::make_unique<Snapshot>(save_.slices, memory, threads, options.io.memory_budget / 2);
    snapshot_->copy_unsteady();
  });
}

void CopiedSave::copy_steady() {
  keep_failure([&] { snapshot_->copy_steady(); });
  save_.state.live.tensors = {};
}

void CopiedSave::keep_failure(const std::function<void()>& work) {
  try {
    if (!failure_) work();
  } catch (...) {
    failure_ = std::current_exception();
    snapshot_.reset();
  }
}

}  // namespace torchcairn
