#include <algorithm>
#include <bit>
#include <deque>
#include <set>

#include "interop/archives/rank_file.h"
#include "interop/archives/readers.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;
using Items = std::vector<const Item*>;  // The same thing in each rank's file.

bool is_dtensor(const Item& item) {
  return is_tensor(item) && item.text.starts_with("_rebuild_from_type") &&
         item.argument(1).text == "DTensor";
}

// What one rank has of a DTensor.
struct Slice {
  Slice(const RankFile& file, const Item& dtensor) : shape(dtensor.argument(2).part(2).sizes()) {
    const Item& state = dtensor.argument(3);
    const Item& slots = state.kind == Kind::kTuple ? state.part(1) : state;
    const Item& spec = slots.attribute("_spec");
    view = file.view_of(slots.attribute("_local_tensor"));
    for (const Item* number : spec.attribute("mesh").attribute("_coordinate_on_dim").parts)
      coordinate.push_back(number->as(Kind::kInt).number);
    for (const Item* it : spec.attribute("placements").parts) {
      if (it->text == "Replicate") {
        placements.push_back(Placement::replicate());
      } else if (it->text == "Shard" || it->text == "_StridedShard") {
        const Item* parts = it->find("split_factor");
        placements.push_back({it->attribute("dim").number, parts != nullptr ? parts->number : 1});
      } else {
        is_placed = false;
      }
    }
    const Item* as_order = spec.find("use_strided_shard_as_shard_order");
    is_literal = as_order != nullptr && as_order->kind == Kind::kBool && as_order->number == 0;
  }

  Shape shape;
  View view;
  Shape coordinate;  // Empty outside the mesh.
  std::vector<Placement> placements;
  bool is_placed = true;  // Not so for partial sums.
  bool is_literal = false;
};

class SliceReader {
 public:
  SliceReader(Contents& contents, FileSet& files, const std::vector<Location>& locations)
      : contents_(contents) {
    for (const Location& location : locations) files_.emplace_back(contents, files, location);
  }

  void read() {
    Items roots;
    for (const RankFile& file : files_) roots.push_back(&file.root());
    add(roots, {});
  }

 private:
  VertexId add(const Items& items, const Place& place) {
    RankFile& first = files_[0];
    if (first.reading([&] { return is_dtensor(*items[0]); })) return add_dtensor(items, place);
    if (items[0]->is_mapping()) return add_mapping(items, place);
    for (size_t rank = 1; rank < items.size(); ++rank) {
      const RankFile& file = files_[rank];
      if (is_as_on_rank_0(file, *items[rank], *items[0])) continue;
      if (last_segment(place.key) == "step")
        file.reading([&] { file.refuse_as_foreign(first, "their step"); });
      return contents_.add_stand_in(
          "it differs between the ranks, and is no DTensor that would say how they belong "
          "together");
    }
    return first.reading([&] { return first.add(*items[0], place); });
  }

  bool is_as_on_rank_0(const RankFile& file, const Item& own, const Item& first) {
    const auto likeness = [](const RankFile& holder, const Item* tensor) {
      return holder.reading([&] { return holder.likeness_of(*tensor); });
    };
    const auto fields = [](const Item* it) {
      return std::tuple(it->kind, it->number, std::bit_cast<uint64_t>(it->real), it->text,
                        it->module, it->parts.size(), it->arguments == nullptr,
                        it->state == nullptr);
    };
    using Pair = std::pair<const Item*, const Item*>;
    std::set<Pair> seen;
    for (std::vector<Pair> left = {{&own, &first}}; !left.empty();) {
      const auto [a, b] = left.back();
      left.pop_back();
      if (a == nullptr || !seen.emplace(a, b).second) continue;
      if (is_tensor(*a) && is_tensor(*b)) {
        if (likeness(file, a) != likeness(files_[0], b)) return false;
        continue;
      }
      if (fields(a) != fields(b)) return false;
      file.reading([&] { contents_.spend(a->parts.size() + 1); });
      for (size_t i = 0; i < a->parts.size(); ++i) left.emplace_back(a->parts[i], b->parts[i]);
      left.insert(left.end(), {{a->arguments, b->arguments}, {a->state, b->state}});
    }
    return true;
  }

  VertexId add_mapping(const Items& items, const Place& place) {
    const auto is_same = [](const Item* a, const Item* b) {
      return a->kind == b->kind && a->text == b->text && a->number == b->number;
    };
    std::vector<Items> entries;
    for (size_t rank = 0; rank < items.size(); ++rank) {
      files_[rank].reading([&] {
        const Items& own = entries.emplace_back(items[rank]->entries());
        contents_.spend(own.size());
        bool fits = own.size() == entries[0].size();
        for (size_t i = 0; fits && i < own.size(); i += 2) fits = is_same(own[i], entries[0][i]);
        if (!fits) files_[rank].refuse_as_foreign(files_[0], "their keys");
      });
    }
    const VertexId vertex = contents_.graph.add({.kind = VertexKind::kDict});
    for (size_t i = 0; i + 1 < entries[0].size(); i += 2) {
      const Item& key = *entries[0][i];
      const bool is_integer = key.kind == Kind::kInt;
      std::string name = is_integer ? std::to_string(key.number) : std::string(key.text);
      Items children;
      for (const Items& own : entries) children.push_back(own[i + 1]);
      const VertexId child = add(children, contents_.enter(place, name));
      contents_.graph.vertices[vertex].children.push_back({std::move(name), child, is_integer});
    }
    return vertex;
  }

  VertexId add_dtensor(const Items& items, const Place& place) {
    std::vector<Slice> slices;
    for (size_t rank = 0; rank < items.size(); ++rank) {
      files_[rank].reading([&] {
        const Slice& own = slices.emplace_back(files_[rank], *items[rank]);
        if (own.shape != slices[0].shape || own.placements != slices[0].placements ||
            own.view.dtype != slices[0].view.dtype)
          files_[rank].refuse_as_foreign(files_[0], key_text(place.key));
      });
    }
    const Slice& first = slices[0];
    if (!first.is_placed) return contents_.add_stand_in("it is a DTensor of partial results");
    const auto [known, is_new] = known_.try_emplace(
        {id_of(first.view.record.value()), first.view.offset, first.shape}, contents_.tiles.size());
    if (!is_new && volume(first.view.shape) > 0)
      return contents_.graph.add_tensor_vertex(known->second);
    return contents_.add_tiled(first.view.dtype, first.shape,
                               files_[0].reading([&] { return tiles_of(slices, place.key); }));
  }

  // How a mesh is pickled changes between releases, but its ranks' coordinates give its sizes.
  static Layout layout_of(const std::vector<Slice>& slices) {
    Shape sizes(slices[0].placements.size(), 1);
    for (const Slice& slice : slices) {
      for (size_t axis = 0; axis < std::min(sizes.size(), slice.coordinate.size()); ++axis)
        sizes[axis] =
            std::max(sizes[axis] - 1, std::min(slice.coordinate[axis], std::ssize(slices))) + 1;
    }
    if (!is_valid_shape(sizes) || volume(sizes) > std::ssize(slices))
      throw CorruptionError("its mesh has more ranks than there are files");
    std::vector<std::string> names;
    while (names.size() < sizes.size()) names.push_back(formatted("d{}", names.size()));
    return {Mesh(std::move(names), sizes), slices[0].placements};
  }

  std::vector<Tile> tiles_of(const std::vector<Slice>& slices, const std::string& key) {
    if (!is_storable(slices[0].shape, sizeof(double) * 2))
      throw CorruptionError(key_text(key) + " has no valid shape");
    const Layout layout = layout_of(slices);
    std::map<Box, View> views;
    for (const Slice& slice : slices) {
      if (slice.coordinate.empty()) continue;
      const Sharding sharding =
          Sharding::of(layout, slice.shape, slice.coordinate, slice.is_literal);
      if (!sharding.blocks.empty() && sharding.local_shape != slice.view.shape)
        throw CorruptionError(
            formatted("a slice of {} does not fit its placements", key_text(key)));
      for (const auto& [box, origin] : sharding.blocks) {
        contents_.enter({}, "");
        View view = slice.view;
        view.offset += offset_of(origin, view.strides);
        view.shape = box.shape;
        views.emplace(box, std::move(view));
      }
    }
    std::vector<Tile> tiles;
    std::vector<const Box*> boxes;
    for (auto& [box, view] : views) {
      boxes.push_back(&box);
      tiles.push_back({box, std::move(view)});
    }
    check_tiling(slices[0].shape, boxes, key_text(key));
    return tiles;
  }

  Contents& contents_;
  std::deque<RankFile> files_;
  std::map<std::tuple<RecordId, int64_t, Shape>, TensorId> known_;  // For tied tensors.
};

}  // namespace

void read_slices(Contents& contents, FileSet& files, const std::vector<Location>& locations) {
  contents.producer = "torch.save, on each rank";
  SliceReader(contents, files, locations).read();
}

}  // namespace torchcairn::archives
