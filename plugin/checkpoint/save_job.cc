#include "checkpoint/save_job.h"

#include <algorithm>

#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "checkpoint/reuse.h"
#include "format/assets.h"
#include "format/hash.h"
#include "format/names.h"
#include "storage/temporary_directory.h"

namespace torchcairn {
namespace {

// How long NFS may take to show rank 0 a file that another machine has written.
constexpr double kFileVisibilityPatience = 60;

// For the ranks to compare. A path that cannot be resolved fails later, on all of them.
std::string topic_for(const std::string& path) {
  try {
    return "save to " + Location::resolve(path).quoted();
  } catch (const CheckpointError&) {
    return "save";
  }
}

}  // namespace

SaveJob::SaveJob(SaveRequest request)
    : request_(std::move(request)),
      operation_(request_.options.group, topic_for(request_.path), request_.options.timeout) {}

void SaveJob::plan() {
  if (operation_.rank() == 0) plan_ = std::make_unique<SavePlan>(operation_.size());
  accept(operation_.exchange<Offer, Orders>(
      Round::kMore,
      {.offer = [&] { return make_offer(); },
       .take = [&](int rank, const Offer& offer) { plan_->add_offer(rank, offer); },
       .decide =
           [&] {
             begin_commit();
             return Orders();
           },
       .reply_to =
           [&](int rank) { return Orders{commit_->save_id(), plan_->take_duties(rank)}; }}));
}

Offer SaveJob::make_offer() {
  state_ = std::exchange(request_.describe, nullptr)();
  directory_ = Location::resolve(request_.path);
  const Workload workload = Workload::plan(request_.options.io, {});
  entries_ = walk_keys(state_.graph, {.choose_rank = own_rank});
  const auto keys = tensor_keys(state_.graph, entries_);

  Offer offer{state_.graph, {}};
  SliceStream digests(workload.window, [](auto) {});
  const bool compares = request_.options.check_replicas && operation_.size() > 1;
  for (TensorId tensor = 0; tensor < keys.size(); ++tensor) {
    const TensorSpec& spec = state_.graph.tensors[tensor];
    if (spec.traits.unallocated && keys[tensor]) {
      throw UnsupportedError(
          formatted("{} has no data: it is on the meta device, or lazy and not yet run. "
                    "Materialise it before saving",
                    key_text(keys[tensor].value_or(""))));
    }
    if (spec.traits.unallocated) continue;
    for (Block& block : state_.tensors[tensor].blocks()) {
      const TensorSlice& slice = held_.emplace_back(
          TensorSlice{tensor, keys[tensor].value_or(""), &spec, spec.dtype, block.box,
                      state_.tensors[tensor].array.get(), std::move(block.local_origin)});
      offer.holdings.push_back({tensor, std::move(block.box), spec.traits.buffer,
                                compares ? hash_slice(slice, slice.bytes(), digests) : ""});
    }
  }
  return offer;
}

void SaveJob::begin_commit() {
  const SaveOptions& options = request_.options;
  plan_->assign(options);
  std::map<std::string, Asset> assets = options.assets;
  std::optional<TemporaryDirectory> scratch;
  if (options.write_assets) {
    options.write_assets(scratch.emplace().path());
    assets[""] = Asset::file(scratch->path());
  }
  commit_ = std::make_unique<Commit>(*directory_);
  try {
    assets_ = write_assets(*directory_ / assets_name(commit_->save_id()), assets);
  } catch (const NotFoundError&) {
    commit_->check_not_retired();
    throw;
  }
}

void SaveJob::accept(Orders orders) {
  save_id_ = std::move(orders.save_id);
  slices_.reserve(orders.duties.size());
  for (const Duty& duty : orders.duties) {
    TensorSlice& slice = slices_.emplace_back(held_.at(duty.holding).narrowed(duty.box));
    slice.tensor = duty.tensor;
    slice.stored_dtype = duty.stored_dtype;
  }
  held_ = {};
}

void SaveJob::keep_failure(const std::function<void()>& work) {
  try {
    if (!failure_) work();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void SaveJob::start_snapshot(Scratch& buffer) {
  keep_failure([&] {
    size_t threads = Workload::plan(request_.options.io, {}).threads;
    // An overlapped copy that took every core would hold up the very thread that it is to free.
    if (request_.options.overlap) threads = std::clamp<size_t>(available_cores() - 1, 1, threads);
    snapshot_ = std::make_unique<Snapshot>(slices_, buffer, threads);
    snapshot_->copy(false);
  });
}

void SaveJob::copy_steady() {
  keep_failure([&] { snapshot_->copy(true); });
  state_.tensors = {};
}

void SaveJob::write() {
  const auto is_more_to_do = operation_.exchange<Report, Value>(
      Round::kLast, {.offer = [&] { return write_files(); },
                     .take = [&](int, Report report) { plan_->add_report(std::move(report)); },
                     .decide = [&] { return commit(); }});
  if (is_more_to_do.as_bool()) request_.recorder->follow_up(std::move(operation_));
}

// Once this returns, the files are rank 0's to commit or to remove.
Report SaveJob::write_files() {
  if (failure_) std::rethrow_exception(failure_);
  if (request_.recorder) request_.recorder->before_writing();
  DataWriter writer(*directory_, save_id_, operation_.rank(), request_.options.io);
  try {
    // On a disk of this node's own there is no directory yet, and rank 0 will say what is wrong.
    if (operation_.rank() != 0) make_directories(*directory_);
    std::vector<std::vector<TensorSlice>> batches(1);
    batches[0] = cut_into_pieces(std::move(slices_));
    if (request_.reuse) {
      batches = reuse_unchanged(request_.previous, operation_.rank(), std::move(batches[0]), writer,
                                request_.options.io);
    }
    writer.write(batches);
  } catch (const NotFoundError&) {
    writer.discard();
    if (commit_) commit_->check_not_retired();
    throw;
  } catch (...) {
    writer.discard();
    throw;
  }
  return writer.take_report();
}

bool SaveJob::commit() {
  Manifest& manifest = plan_->finish();
  manifest.summary.save_id = save_id_;
  manifest.table.assets = std::move(assets_);
  StepRecorder* const recorder = request_.recorder.get();
  Commit::ReplaceCheck check;
  if (recorder != nullptr) {
    manifest.summary.record = recorder->make_record(save_id_);
    check = std::bind_front(&StepRecorder::check_replaceable, recorder);
  }
  const double patience = std::min(request_.options.timeout / 4, kFileVisibilityPatience);
  commit_->finish(manifest, operation_.size() == 1 ? 0 : patience, check);
  log_info(formatted("saved {}: {} in {}", directory_->path(),
                     size_text(manifest.summary.tensor_bytes), seconds_text(stopwatch_.seconds())));
  return recorder != nullptr && recorder->after_commit();
}

}  // namespace torchcairn
