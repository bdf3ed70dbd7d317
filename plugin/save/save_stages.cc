#include "save/save_stages.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "base/text.h"
#include "engine/checksum.h"
#include "engine/writer.h"
#include "format/assets.h"
#include "format/exposure.h"
#include "format/names.h"
#include "graph/exclusion.h"
#include "layout/box.h"
#include "live/state_check.h"
#include "save/delta_round.h"
#include "save/narrowing.h"
#include "save/outline.h"
#include "save/reuse.h"
#include "storage/temporary_directory.h"

namespace torchcairn {
namespace {

// For the ranks to compare. A path that cannot be resolved fails later, on all of them.
std::string topic_for(const SaveRequest& request) {
  try {
    return formatted("save {}to {}", request.baseline ? "with deltas " : "",
                     Location::resolve(request.path).quoted());
  } catch (const CheckpointError&) {
    return "save";
  }
}

void add_assets(PendingCommit& pending, const Location& directory,
                const std::map<std::string, Asset>& assets, const SaveRequest& request) {
  std::ranges::move(
      write_assets(directory / assets_name(pending.save_id), assets, {}, request.on_missed_asset),
      std::back_inserter(pending.assets));
  std::vector<std::string> exposed;
  for (const ExposedFile& file : pending.plan.exposed_files) exposed.push_back(file.exposed_as);
  for (const AssetFile& asset : pending.assets) {
    if (request.options.expose_assets) exposed.push_back(asset.name);
  }
  check_exposed_names(exposed);
}

PendingCommit begin_commit(SavePlan plan, const SaveRequest& request) {
  const SaveOptions& options = request.options;
  SaveTarget& target = *request.target;
  plan.begin(options);
  std::map<std::string, Asset> assets;
  std::map<std::string, Asset> handed;
  for (const auto& [name, asset] : options.assets)
    (asset.is_handed_over ? handed : assets)[name] = asset;
  std::optional<TemporaryDirectory> scratch;
  if (options.write_assets) {
    options.write_assets(scratch.emplace().path());
    lay_over(assets, "", Asset::file(scratch->path()));
  }
  PendingCommit pending{std::move(plan), target.begin(), {}, std::make_unique<HandedAssets>()};
  try {
    add_assets(pending, target.directory_for(pending.save_id), assets, request);
  } catch (const NotFoundError&) {
    target.explain_loss();
    throw;
  }
  pending.handed->by_name = std::move(handed);
  return pending;
}

const std::vector<ExposedFile>& exposed_files_of(const std::optional<PendingCommit>& pending) {
  static const std::vector<ExposedFile> kNone;
  return pending ? pending->plan.exposed_files : kNone;
}

// A duty names only a box. Its slice also says where that box lies in memory. This uses up the
// holdings whose steadiness is as given, or all.
std::vector<TensorSlice> take_slices(PlannedSave& save, std::optional<bool> steady = {}) {
  std::set<TensorId> exposed;
  for (const ExposedFile& file : exposed_files_of(save.pending)) {
    for (const ExposedFile::Tensor& tensor : file.tensors) exposed.insert(tensor.id);
  }
  const std::vector<Duty>& duties = save.duties();
  std::vector<TensorSlice> slices;
  slices.reserve(duties.size());
  for (const Duty& duty : duties) {
    TensorSlice& source = save.state.held.at(duty.holding);
    if (steady && source.spec->traits.steady != steady) continue;
    const bool is_only =
        duty.box == source.box && (&duty == &duties.back() || (&duty + 1)->holding != duty.holding);
    TensorSlice& slice =
        slices.emplace_back(is_only ? std::move(source) : source.narrowed(duty.box));
    slice.tensor = duty.tensor;
    slice.stored_dtype = duty.stored_dtype;
    slice.is_for_exposed_file = exposed.contains(duty.tensor);
  }
  return slices;
}

std::vector<uint64_t> checksums_for(const std::vector<Check>& checks, const OfferedState& state,
                                    const IoOptions& io) {
  std::vector<const TensorSlice*> slices;
  std::vector<size_t> positions;
  for (const Check& check : checks) {
    // Tied keys list a holding once each.
    const TensorSlice* slice = &state.held.at(check.holding);
    if (slices.empty() || slices.back() != slice) slices.push_back(slice);
    positions.push_back(slices.size() - 1);
  }
  const std::vector<uint64_t> found = checksums_of(slices, io);
  std::vector<uint64_t> checksums;
  for (const size_t position : positions) checksums.push_back(found[position]);
  return checksums;
}

// Each rank first sends one number, so that rank 0 has little to read if all agree. `failure` takes
// the place of comparing, so that the other ranks hear of it.
void compare_replicas(PlannedSave& save, Moment moment, const IoOptions& io,
                      const std::exception_ptr& failure = nullptr) {
  const std::optional<std::vector<Check>>& checks = save.known->orders.checks.at(moment);
  if (!checks) return;
  Value::List own;
  const auto weigh = [&] {
    if (failure) std::rethrow_exception(failure);
    uint64_t sum = 0;
    for (const uint64_t checksum : checksums_for(*checks, save.state, io)) {
      sum += checksum * (*checks)[own.size()].weight;
      own.emplace_back(static_cast<int64_t>(checksum));
    }
    return Value(static_cast<int64_t>(sum));
  };
  uint64_t total = 0;
  const auto all_agree = save.operation.exchange<Value, Value>(
      Round::kMore,
      {.offer = weigh,
       .take = [&](int, const Value& sum) { total += static_cast<uint64_t>(sum.as_int()); },
       .decide = [&] { return Value(total == 0); }});
  if (all_agree.as_bool()) return;

  std::vector<std::vector<uint64_t>> checksums;
  std::vector<Orders> orders;
  const auto take = [&](int, const Value& list) {
    std::vector<uint64_t>& of_rank = checksums.emplace_back();
    for (const Value& checksum : list.as_list()) of_rank.push_back(checksum.as_int());
  };
  const auto decide = [&] {
    orders = save.pending->plan.split_replicas(moment, checksums, save.request.options);
    return Orders();
  };
  auto changes = save.operation.exchange<Value, Orders>(
      Round::kMore, {.offer = [&] { return Value::list(std::move(own)); },
                     .take = take,
                     .decide = decide,
                     .reply_to = [&](int rank) { return std::move(orders[rank]); }});
  std::vector<Duty> duties = std::move(changes.duties);
  std::ranges::copy_if(save.duties(), std::back_inserter(duties), [&](const Duty& duty) {
    return !std::ranges::binary_search(changes.replaced, duty.tensor);
  });
  std::ranges::stable_sort(duties, {}, &Duty::holding);
  save.amended_duties = std::move(duties);
}

// An overlapped copy that took every core would hold up the very thread that it is to free.
IoOptions io_of_snapshot(const SaveOptions& options) {
  size_t threads = Workload::plan(options.io, {}).threads;
  if (options.overlap) threads = std::clamp<size_t>(available_cores() - 1, 1, threads);
  return {.memory_budget = options.io.memory_budget, .threads = threads};
}

std::vector<const TensorSlice*> held_slices(const OfferedState& state, bool steady) {
  std::vector<const TensorSlice*> slices;
  for (const TensorSlice& slice : state.held) {
    if (slice.spec->traits.steady == steady) slices.push_back(&slice);
  }
  return slices;
}

// Has the steady slices use borrowed arrays, and returns those.
std::vector<LiveTensor> borrow_steady(OfferedState& state) {
  std::vector<LiveTensor> borrowed(state.live.tensors.size());
  for (TensorSlice& slice : state.held) {
    if (!slice.spec->traits.steady) continue;
    std::shared_ptr<Array>& array = borrowed[slice.tensor].array;
    if (!array) array = slice.array->borrow();
    if (!array) array = state.live.tensors[slice.tensor].array;
    slice.array = array.get();
  }
  return borrowed;
}

FilePlan plan_of(const ExposedFile& file, const std::vector<TensorSlice>& slices,
                 const PlannedSave& save) {
  FilePlan plan = FilePlan::of(file, slices);
  const std::vector<LibraryFile>& files = save.state.live.files;
  const auto own = std::ranges::find(files, file.exposed_as, &LibraryFile::name);
  if (own == files.end()) return plan;
  plan.pickle = own->pickle;
  plan.summary.save_id = save.save_id;
  plan.summary.time = seconds_since_1970();
  plan.summary.producer = "torchcairn " TORCHCAIRN_VERSION;
  plan.summary.metadata = save.request.options.metadata;
  return plan;
}

// A rank's slices, as they are stored.
struct Contents {
  explicit Contents(std::vector<TensorSlice> slices) {
    std::ranges::copy_if(slices, std::back_inserter(of_exposed_files),
                         &TensorSlice::is_for_exposed_file);
    std::erase_if(slices, std::mem_fn(&TensorSlice::is_for_exposed_file));
    pieces = cut_into_pieces(std::move(slices));
  }

  std::vector<TensorSlice> of_exposed_files;
  std::vector<TensorSlice> pieces;
};

// Once this returns, the files are rank 0's to commit or to remove.
Report write_files(PlannedSave& save, Contents& contents, const DeltaOrders& deltas) {
  const SaveRequest& request = save.request;
  const int rank = save.operation.rank();
  DataWriter writer(save.directory, save.save_id, rank, request.options.io,
                    request.options.expose_assets ? kHiddenDataSuffix : kDataSuffix);
  if (auto place = request.target->only_file(save.save_id)) writer.divert_to(std::move(*place));
  try {
    request.target->before_writing();
    if (save.pending && !save.pending->handed->by_name.empty()) {
      const std::unique_ptr<HandedAssets> handed = std::move(save.pending->handed);
      add_assets(*save.pending, save.directory, handed->by_name, request);
    }
    // On a disk of this node's own there is no directory yet, and rank 0 will say what is wrong.
    if (rank != 0) make_directories(save.directory);
    std::vector<std::vector<TensorSlice>> batches;
    // The deltas refer to the pieces.
    if (deltas.writes_whole)
      batches.push_back(deltas.encoded.empty() ? std::move(contents.pieces) : contents.pieces);
    if (deltas.writes_whole && request.reuse) {
      const auto anchor =
          deltas.to_reuse.empty() ? request.previous : save.directory.directory() / deltas.to_reuse;
      batches = reuse_unchanged(anchor, rank, std::move(batches[0]), writer);
    }
    std::vector<FilePlan> files;  // Exposed ones come first, since they may be far larger.
    for (const ExposedFile& file : exposed_files_of(save.pending)) {
      FilePlan plan = plan_of(file, contents.of_exposed_files, save);
      if (!request.reuse || !reuse_exposed_file(request.previous, plan, writer))
        files.push_back(std::move(plan));
    }
    for (const std::vector<TensorSlice>& batch : batches) writer.share_out(batch, files);
    writer.share_out(deltas.encoded, files);
    if (deltas.non_finite) writer.note_non_finite(*deltas.non_finite);
    writer.write(std::move(files));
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
void finish(PlannedSave& save, std::vector<TensorSlice> slices,
            const std::exception_ptr& failure = nullptr) {
  std::optional<Contents> contents;
  const auto own = [&]() -> Contents& {
    if (failure) std::rethrow_exception(failure);
    return contents ? *contents : contents.emplace(std::move(slices));
  };
  Baseline* const baseline = save.request.baseline.get();
  DeltaOrders deltas;
  if (baseline != nullptr) {
    const auto compare = [&] {
      return baseline->compare(own().pieces, Workload::plan(save.request.options.io, {}).threads);
    };
    deltas = agree_on_delta(save.operation, *save.request.target, compare,
                            save.pending ? &save.pending->plan.manifest.summary : nullptr);
  }
  const auto write = [&] { return write_files(save, own(), deltas); };
  int64_t stored = 0;
  int64_t shared = 0;
  const auto take = [&](int, Report report) {
    for (const DataFile& file : report.files) stored += static_cast<int64_t>(file.size);
    shared += static_cast<int64_t>(report.shared_bytes);
    save.pending->plan.add_report(std::move(report));
  };
  const auto decide = [&] {
    return Value::list({commit(save, save.pending->plan.finish()), stored - shared, shared});
  };
  const auto reply = save.operation.exchange<Report, Value>(
      Round::kLast, {.offer = write, .take = take, .decide = decide});
  const Value::List& parts = reply.as_list();
  if (save.pending && save.pending->plan.is_repeatable)
    save.known->whole.emplace(std::move(save.pending->plan)).keep_outline();
  save.plans->keep(std::move(save.known));
  if (parts.at(0).as_bool()) save.request.target->follow_up(std::move(save.operation));
  if (baseline != nullptr) baseline->set_saved_as(save.save_id);
  save.request.meter->note_commit({.written = static_cast<uint64_t>(parts.at(1).as_int()),
                                   .shared = static_cast<uint64_t>(parts.at(2).as_int())});
}

// One rank's side of the rounds that end in a plan.
class Planning {
 public:
  Planning(SaveRequest request, KnownPlans& plans)
      : request_(std::move(request)),
        plans_(plans),
        operation_(request_.options.group, topic_for(request_), request_.options.timeout) {}

  PlannedSave run() && {
    std::optional<std::string> save_id = repeat_plan();
    if (!save_id) save_id = make_plan();
    state_.live.graph.vertices = std::vector<Vertex>();
    state_.live.sketch.reset();
    Location directory = request_.target->directory_for(*save_id);
    return {.request = std::move(request_),
            .operation = std::move(operation_),
            .directory = std::move(directory),
            .save_id = std::move(*save_id),
            .state = std::move(state_),
            .known = std::move(known_),
            .plans = &plans_,
            .pending = std::move(pending_)};
  }

 private:
  Value describe_and_propose() {
    const SaveOptions& options = request_.options;
    LiveState described = std::exchange(request_.describe, nullptr)();
    if (request_.baseline) request_.baseline->begin();
    if (!request_.target) {
      request_.target = std::make_shared<SharedDirectory>(Location::resolve(request_.path), options,
                                                          nullptr, stopwatch_);
    }
    // What fits a narrower dtype is a part of the outline, and depends on the keys.
    if (!options.store_as.empty()) described.draw_sketch();
    Value names = described.sketch ? Value() : complete_graph(described);
    const std::string outline = outline_of(described, request_, operation_.size());
    known_ = plans_.take(outline);
    if (!known_) known_ = std::make_unique<KnownPlan>(outline);
    if (described.sketch && known_->value_count != described.sketch->values.size()) {
      known_->names = complete_graph(described);
      known_->value_count = std::ranges::count_if(described.graph.vertices, is_plain_value);
    }
    if (names.is_none()) names = known_->names;
    state_ = hold_state(std::move(described), known_->keys);
    known_->keys = state_.keys;
    Value::List parts = {std::move(names)};
    parts.push_back(propose_repeat(*known_, state_));
    parts.push_back(Value::list_of(std::views::keys(options.assets)));
    return Value::list(std::move(parts));
  }

  // Returns the report on the exclusions, if they are to be checked.
  Value complete_graph(LiveState& state) const {
    const SaveOptions& options = request_.options;
    state.draw_sketch();
    Value names = request_.checks_exclusions ? NameCheck::report(state, options.exclude) : Value();
    cut_excluded(state.graph, options.exclude);
    cut_excluded(state.graph, state.excluded);
    mark_too_large(state, options);
    return names;
  }

  // Each of the next two returns the id of the save.
  std::optional<std::string> repeat_plan() {
    Repetition repetition;
    NameCheck exclusions;
    const auto take = [&](int rank, const Value& message) {
      exclusions.add(message.as_list().at(0));
      repetition.add(*known_, rank, message.as_list().at(1));
      check_first_rank_has(request_.options, rank, message.as_list().at(2));
    };
    const auto decide = [&]() -> Value {
      refuse_idle("exclude", exclusions.idle(), kAdviceForIdleExclusions);
      std::optional<SavePlan> plan = std::exchange(known_->whole, std::nullopt);
      if (!plan || !repetition.is_possible()) return {};
      return begin(std::move(*plan));
    };
    const auto save_id = operation_.exchange<Value, Value>(
        Round::kMore,
        {.offer = [&] { return describe_and_propose(); }, .take = take, .decide = decide});
    return save_id.is_none() ? std::nullopt : std::optional(save_id.as_string());
  }

  std::string make_plan() {
    SavePlanner planner(operation_.size());
    std::array<std::optional<std::vector<std::vector<Check>>>, kMoments> checks;
    const auto plan = [&] {
      begin(std::move(planner).plan(request_.options, state_.live));
      for (const Moment moment : {kAtOnce, kDeferred})
        checks.at(moment) = pending_->plan.contents.checks(moment);
      return Orders();
    };
    const auto orders_for = [&](int rank) {
      Orders orders{pending_->save_id, std::move(pending_->plan.duties[rank])};
      for (const Moment moment : {kAtOnce, kDeferred}) {
        if (auto& all = checks.at(moment)) orders.checks.at(moment) = std::move((*all)[rank]);
      }
      return orders;
    };
    const auto offer = [&] {
      if (state_.live.sketch) complete_graph(state_.live);  // Another rank's outline is new.
      return take_offer(state_, request_.options);
    };
    known_->orders = operation_.exchange<Offer, Orders>(
        Round::kMore, {.offer = offer,
                       .take = [&](int rank, const Offer& it) { planner.add_offer(rank, it); },
                       .decide = plan,
                       .reply_to = orders_for});
    return known_->orders.save_id;
  }

  std::string begin(SavePlan plan) {
    pending_ = begin_commit(std::move(plan), request_);
    return pending_->save_id;
  }

  SaveRequest request_;
  KnownPlans& plans_;
  GroupOperation operation_;
  Stopwatch stopwatch_;
  OfferedState state_;
  std::unique_ptr<KnownPlan> known_;
  std::optional<PendingCommit> pending_;
};

}  // namespace

HandedAssets::~HandedAssets() {
  for (const Asset& asset : std::views::values(by_name)) {
    Failure::of([&] {
      const Location place = Location::resolve(asset.path);
      remove_tree(place);
      place.fs().remove_directory(place.directory().path());
    });
  }
}

PlannedSave plan_save(SaveRequest request, KnownPlans& plans) {
  PlannedSave save = Planning(std::move(request), plans).run();
  compare_replicas(save, kAtOnce, save.request.options.io);
  return save;
}

void write_and_commit(PlannedSave save) {
  compare_replicas(save, kDeferred, save.request.options.io);
  finish(save, take_slices(save));
}

void write_and_commit(CopiedSave save) {
  if (save.shared_failure_) std::rethrow_exception(save.shared_failure_);
  std::vector<TensorSlice> slices;
  save.keep_failure([&] { slices = save.snapshot_->take_copies(); });
  finish(save.save_, std::move(slices), save.failure_);
}

CopiedSave::CopiedSave(PlannedSave save, SnapshotMemory& memory) : save_(std::move(save)) {
  OfferedState& state = save_.state;
  const bool overlap = save_.request.options.overlap;
  std::vector<LiveTensor> borrowed;
  keep_failure([&] {
    io_ = io_of_snapshot(save_.request.options);
    size_t device_bytes = 0;
    for (const Duty& duty : save_.duties()) {
      if (state.held.at(duty.holding).array->device() != nullptr)
        device_bytes += aligned_size(volume(duty.box.shape) * element_size(duty.stored_dtype));
    }
    snapshot_ = std::make_unique<Snapshot>(device_bytes, memory, io_.threads, io_.memory_budget / 2,
                                           save_.request.baseline.get());
    const std::vector<const TensorSlice*> unsteady = held_slices(state, /*steady=*/false);
    ChangeWatch unsteady_watch(unsteady);
    if (overlap) borrowed = borrow_steady(state);
    steady_watch_ = std::make_unique<ChangeWatch>(held_slices(state, /*steady=*/true));
    if (overlap) {
      steady_watch_->take_samples();
      for (const TensorSlice* slice : unsteady)
        slice->array->for_each_part(std::mem_fn(&Array::outlive_queued_copies));
    }
    snapshot_->copy_unsteady(take_slices(save_, /*steady=*/false));
    unsteady_watch.check_versions();
  });
  if (overlap) state.live.tensors = std::move(borrowed);
}

void CopiedSave::copy_steady() {
  try {
    compare_replicas(save_, kDeferred, io_, failure_);
  } catch (...) {
    failure_ = shared_failure_ = std::current_exception();
    snapshot_.reset();
  }
  keep_failure(
      [&] { steady_watch_->copy_steady(take_slices(save_, /*steady=*/true), *snapshot_); });
  steady_watch_.reset();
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
