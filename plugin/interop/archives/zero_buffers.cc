#include "interop/archives/zero_buffers.h"

#include "layout/box.h"

namespace torchcairn::archives {
namespace {

[[noreturn]] void refuse_sizes(int64_t held, int64_t needed) {
  throw CorruptionError(
      formatted("its ranks have {} elements where its parameters have {}, so its files are of "
                "different saves",
                held, needed));
}

}  // namespace

void ZeroBuffer::place_end_to_end(const std::vector<int64_t>& gaps) {
  int64_t held = 0;
  for (const View& view : masters) held += volume(view.shape);
  int64_t start = 0;
  size_t rank = 0;
  int64_t rank_start = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int64_t size = volume(parameters[i].shape);
    const int64_t gap = i < gaps.size() ? gaps[i] : 0;
    if (gap < 0 || gap > 1024 || size > held - start) refuse_sizes(held, start + size);
    for (int64_t first = 0; first < size;) {
      const int64_t offset = start + first - rank_start;
      const int64_t count = std::min(size - first, volume(masters[rank].shape) - offset);
      if (count <= 0) {
        rank_start += volume(masters[rank++].shape);
        continue;
      }
      parameters[i].fragments.push_back({rank, first, count, offset});
      first += count;
    }
    start += size + gap;
  }
  // The whole is padded to a few elements for each rank.
  if (held - start > 16 * std::ssize(masters)) refuse_sizes(held, start);
}

void ZeroBuffer::place_by_parameter() {
  const int64_t ranks = std::ssize(masters);
  const int64_t held = volume(masters.at(0).shape);
  int64_t offset = 0;
  for (ZeroParameter& parameter : parameters) {
    const int64_t size = volume(parameter.shape);
    const int64_t share = size / ranks + (size % ranks > 0 ? 1 : 0);
    if (share > held - offset) refuse_sizes(held * ranks, offset * ranks + size);
    for (int64_t first = 0, rank = 0; first < size; first += share, ++rank) {
      parameter.fragments.push_back(
          {static_cast<size_t>(rank), first, std::min(share, size - first), offset});
    }
    offset += share;
  }
  if (offset != held) refuse_sizes(held * ranks, offset * ranks);
}

VertexId add_fragments(Contents& contents, const ZeroParameter& parameter,
                       const std::vector<View>& views) {
  std::vector<Tile> tiles;
  for (const auto& [rank, first, count, offset] : parameter.fragments) {
    View view = views.at(rank);
    if (view.shape.size() != 1 || (view.shape[0] > 1 && view.strides[0] != 1) ||
        offset + count > view.shape[0] || view.dtype != views[0].dtype) {
      throw CorruptionError(
          formatted("rank {} does not have its part of {}", rank, key_text(parameter.name)));
    }
    view.offset += offset;
    for_each_box_between(whole(parameter.shape), first, first + count, [&](const Box& box) {
      contents.enter({}, "");
      view.shape = box.shape;
      view.strides = dense_strides(box.shape);
      tiles.push_back({box, view});
      view.offset += volume(box.shape);
    });
  }
  return contents.add_tiled(views.at(0).dtype, parameter.shape, std::move(tiles));
}

}  // namespace torchcairn::archives
