#include "match/reads.h"

#include "graph/fit.h"

namespace torchcairn {

void Reads::offer(TensorId live, EntryId saved) {
  Fill& fill = fills_[live];
  const auto is_per_rank = [&](EntryId entry) { return saved_.entries()[entry].per_rank; };
  if (fill.source == kNoId || (is_per_rank(saved) && !is_per_rank(fill.source))) {
    fill.source = saved;
    return;
  }
  const TensorId source = saved_.vertex(saved).tensor;
  const TensorId other = saved_.vertex(fill.source).tensor;
  if (other == source || is_per_rank(saved) != is_per_rank(fill.source)) return;
  const TensorSpec& spec = saved_.graph().tensors[source];
  const TensorSpec& other_spec = saved_.graph().tensors[other];
  fill.is_disputed |= spec.dtype != other_spec.dtype || spec.shape != other_spec.shape ||
                      !options_.same_contents(source, other);
}

TensorId Reads::fill(TensorId live) {
  Fill& fill = fills_[live];
  if (fill.read != kNoId) return fill.read;
  const TensorSpec& spec = live_.graph().tensors[live];
  const auto destination = spec.traits.unallocated ? Destination::kLike : Destination::kInPlace;
  return fill.read = add({saved_.vertex(fill.source).tensor, live, destination, spec.dtype,
                          is_allocated_as_saved(live)});
}

TensorId Reads::for_receiver(EntryId saved) {
  const TensorId source = saved_.vertex(saved).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  const EntryId twin = live_.find(saved_.name(saved));
  const TensorId live = twin == kNoId ? kNoId : live_.vertex(twin).tensor;
  if (live == kNoId) return add({source, kNoId, Destination::kNew, spec.dtype});
  if (live_.vertex(twin).traits.resizable) {
    if (const auto read = try_in_place(saved, live)) return *read;
  }
  const bool alike = spec.shape == live_.graph().tensors[live].shape;
  const TensorRead read{source, live, alike ? Destination::kLike : Destination::kBeside,
                        spec.dtype};
  if (alike && is_in_module(twin) && !live_.graph().tensors[live].traits.overlapping) {
    if (options_.clashes.contains(live))
      ledger_.mismatch(saved_.name(saved), std::string(kMemoryConflict));
    // The module itself finds tied tensors whose saved values differ.
    if (fills_[live].source == kNoId && copied_in_.insert(live).second)
      match_.copied_in.push_back(read);
  }
  return add(read);
}

bool Reads::is_in_module(EntryId live) const {
  if (live == 0) return false;
  const Vertex& parent = live_.vertex(live_.entry(live).parent);
  return parent.kind == VertexKind::kModule && parent.traits.identity;
}

// A live order other than the default was asked for.
bool Reads::is_allocated_as_saved(TensorId live) const {
  return live_.graph().tensors[live].traits.unallocated &&
         is_row_major(live_.graph().tensors[live].order);
}

std::optional<TensorId> Reads::try_in_place(EntryId saved, TensorId live) {
  if (live == kNoId) return std::nullopt;
  const TensorId source = saved_.vertex(saved).tensor;
  const TensorSpec& spec = saved_.graph().tensors[source];
  const TensorSpec& target = live_.graph().tensors[live];
  if (spec.shape != target.shape || spec.dtype != target.dtype || target.traits.unallocated ||
      target.traits.overlapping || options_.clashes.contains(live)) {
    return std::nullopt;
  }
  Fill& fill = fills_[live];
  if (fill.source == kNoId && !target.traits.aliased)
    fill = {saved, add({source, live, Destination::kInPlace, spec.dtype})};
  const bool gets_this = fill.read != kNoId && match_.reads[fill.read].saved == source;
  return gets_this ? std::optional(fill.read) : std::nullopt;
}

TensorId Reads::add(const TensorRead& read) {
  const auto id = static_cast<TensorId>(match_.reads.size());
  if (read.destination != Destination::kInPlace) {
    if (const auto [known, is_new] = new_tensors_.emplace(read, id); !is_new) return known->second;
  }
  match_.reads.push_back(read);
  match_.results.add_tensor({read.dtype, read.dtype, saved_.graph().tensors[read.saved].shape});
  return id;
}

}  // namespace torchcairn
