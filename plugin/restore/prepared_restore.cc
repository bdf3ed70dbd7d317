#include "restore/prepared_restore.h"

#include <algorithm>

#include "base/text.h"

namespace torchcairn {
namespace {

bool is_in_place(const TensorRead& read) { return read.destination == Destination::kInPlace; }

// Running out of memory is PyTorch's error, which knows no key.
std::shared_ptr<Array> made_for(std::string_view key,
                                const std::function<std::shared_ptr<Array>()>& make) {
  try {
    return make();
  } catch (const CheckpointError&) {
    throw;
  } catch (const std::exception& error) {
    throw CheckpointError(
        formatted("{} needs a new tensor, which cannot be made. Free some memory, or restore that "
                  "part while it is in host memory. Nothing has changed: {}",
                  key_text(key), first_line(error.what())));
  }
}

// For the tensors whose size the checkpoint alone decides.
void check_new_sizes(const MatchedRestore& matched, ReadPlan plan, const IoOptions& io) {
  for (const TensorRead& read : matched.match.reads) {
    if (!is_in_place(read) && matched.sharding_of(read) == nullptr)
      plan.add_whole(matched.source->graph_by_rank(), read.saved);
  }
  matched.source->check_sizes(plan.requests, io);
}

}  // namespace

ReadPlan MatchedRestore::needs_of(int rank) const {
  const Graph& saved = source->graph_by_rank();
  ReadPlan plan{KeyIndex(saved)};
  std::vector<bool> is_matched(saved.tensors.size());
  for (const TensorRead& read : match.reads) {
    is_matched[read.saved] = true;
    const auto replica = replicas.find(read.saved);
    if (replica != replicas.end() && replica->second.reader != rank && is_replica(read)) continue;
    const Sharding* sharding = sharding_of(read);
    sharding != nullptr ? plan.add(read.saved, sharding->blocks)
                        : plan.add_whole(saved, read.saved);
  }
  for (TensorId tensor = 0; tensor < is_matched.size(); ++tensor) {
    if (!is_matched[tensor] && !match.status.pending.empty()) plan.add_whole(saved, tensor);
  }
  return plan;
}

const Sharding* MatchedRestore::sharding_of(const TensorRead& read) const {
  const bool follows_live = is_in_place(read) || read.destination == Destination::kLike;
  return follows_live ? live->tensors[read.live].sharding.get() : nullptr;
}

bool MatchedRestore::is_replica(const TensorRead& read) const {
  const TensorSpec& spec = source->graph().tensors[read.saved];
  const Sharding* sharding = sharding_of(read);
  return read.dtype == spec.dtype &&
         (sharding == nullptr || sharding->blocks == whole_blocks(spec.shape));
}

PreparedRestore::PreparedRestore(MatchedRestore matched, const RestoreRequest& request, int rank)
    : matched_(std::move(matched)), plan_{KeyIndex(matched_.source->graph_by_rank())} {
  const Graph& saved = matched_.source->graph_by_rank();
  check_new_sizes(matched_, plan_, request.options.io);
  plan_.requests.reserve(matched_.match.reads.size());
  for (const TensorRead& read : matched_.match.reads) {
    const Shape& shape = saved.tensors[read.saved].shape;
    const std::string_view key = plan_.keys.key_of(read.saved);
    const Sharding* sharding = matched_.sharding_of(read);
    std::shared_ptr<Array> array =
        read.live == kNoId ? nullptr : matched_.live->tensors[read.live].array;
    if (!is_in_place(read)) {
      // A shard has to lie as the tensor that wraps it says.
      const bool is_as_saved = read.in_saved_order && sharding == nullptr;
      array = made_for(key, [&] {
        return request.make_array(read.dtype, sharding != nullptr ? array->shape() : shape,
                                  read.destination, array.get(),
                                  is_as_saved ? saved.tensors[read.saved].order : MemoryOrder());
      });
    }
    arrays_.push_back(array);
    std::vector<Block> blocks = sharding != nullptr ? sharding->blocks : whole_blocks(shape);
    Array* const filled = request.options.atomic && is_in_place(read)
                              ? stage(key, *array, blocks, request.make_array)
                              : array.get();

    const auto replica = matched_.replicas.find(read.saved);
    if (replica != matched_.replicas.end() && replica->second.array == nullptr &&
        matched_.is_replica(read)) {
      replica->second.array = filled;
      if (replica->second.reader != rank) continue;
    }
    plan_.add(read.saved, std::move(blocks), filled);
  }
  announce_reading(saved, plan_.requests, request.options.io);
  reading_ = matched_.source->prepare(plan_.requests, request.options.io);
}

Array* PreparedRestore::stage(std::string_view key, Array& target, const std::vector<Block>& blocks,
                              const ArrayFactory& make_array) {
  staged_.push_back(made_for(key, [&] {
    return make_array(target.dtype(), target.shape(), Destination::kLike, &target, {});
  }));
  for (const Block& block : blocks) {
    last_copies_.push_back({staged_.back().get(),
                            &target,
                            {{block.local_origin, block.box.shape}, block.local_origin}});
  }
  return staged_.back().get();
}

void PreparedRestore::mark_written() {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    if (is_in_place(matched_.match.reads[i])) arrays_[i]->mark_written();
  }
}

Restored PreparedRestore::read(GroupOperation& operation, const IoOptions& io) && {
  const bool writes_at_once =
      staged_.empty() && std::ranges::any_of(matched_.match.reads, is_in_place);
  try {
    if (writes_at_once) mark_written();
    operation.all(matched_.replicas.empty() ? Round::kLast : Round::kMore, reading_);
    if (!matched_.replicas.empty()) broadcast_arrays(operation, matched_.replicas, io);
  } catch (const CheckpointError& error) {
    if (!writes_at_once) throw;
    throw_error(error.kind(), std::string(error.message()), kPartlyWritten);
  }
  if (!staged_.empty()) {
    mark_written();
    copy_arrays(last_copies_, io);
  }
  return {std::move(matched_.match), std::move(arrays_), matched_.source, std::move(matched_.keys)};
}

}  // namespace torchcairn
