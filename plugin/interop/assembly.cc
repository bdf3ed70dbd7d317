#include "interop/assembly.h"

#include <algorithm>
#include <deque>

#include "base/limits.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "interop/file_source.h"
#include "layout/box.h"
#include "layout/coverage.h"

namespace torchcairn {
namespace {

// Numbers for the new tensor's axes, as they are for the saved one's. Its other axes get `rest`.
Shape along_saved_axes(const Shape& numbers, const Cutout& cutout, int64_t rest) {
  Shape saved(cutout.box.shape.size(), rest);
  for (size_t axis = 0; axis < numbers.size(); ++axis) {
    if (cutout.axes[axis] >= 0) saved[cutout.axes[axis]] = numbers[axis];
  }
  return saved;
}

Shape along_new_axes(const Shape& numbers, const Cutout& cutout, int64_t rest) {
  Shape moved;
  for (const int64_t axis : cutout.axes) moved.push_back(axis < 0 ? rest : numbers[axis]);
  return moved;
}

bool is_well_formed(const Cutout& cutout) {
  const auto rank = std::ssize(cutout.box.shape);
  const Shape& axes = cutout.axes;
  const auto is_own_axis = [&](int64_t it) {
    return it == -1 || (it >= 0 && it < rank && std::ranges::count(axes, it) == 1);
  };
  if (!is_storable(cutout.shape, sizeof(double) * 2) || !is_valid_shape(cutout.box.shape) ||
      std::ssize(cutout.box.origin) != rank || !std::ranges::all_of(axes, is_own_axis))
    return false;
  const Box place{cutout.origin, along_new_axes(cutout.box.shape, cutout, 1)};
  return lies_within(place, cutout.shape) && volume(place.shape) == volume(cutout.box.shape);
}

// A region of an array, with the axes of the saved tensor that fills it.
class TurnedRegion final : public Array {
 public:
  TurnedRegion(Array& array, const Box& region, const Cutout& cutout)
      : Array(array.dtype(), along_saved_axes(region.shape, cutout, 1)),
        array_(array),
        origin_(region.origin),
        cutout_(cutout) {
    if (const HostView* view = array.host_view()) {
      view_ = view->from(origin_);
      view_->strides = along_saved_axes(view->strides, cutout, 1);
    }
  }

  const HostView* host_view() const override { return view_ ? &*view_ : nullptr; }
  Device* device() const override { return array_.device(); }
  void read(const Box& region, const HostView& out) const override {
    array_.read(turned(region), turned(out));
  }
  void write(const Box& region, const HostView& in) override {
    array_.write(turned(region), turned(in));
  }

 private:
  Box turned(const Box& region) const {
    return translate(
        {along_new_axes(region.origin, cutout_, 0), along_new_axes(region.shape, cutout_, 1)},
        Shape(origin_.size()), origin_);
  }
  HostView turned(const HostView& view) const {
    return {view.data, view.dtype, along_new_axes(view.strides, cutout_, 1)};
  }

  Array& array_;
  Shape origin_;
  const Cutout& cutout_;
  std::optional<HostView> view_;
};

class AssembledSource final : public Source {
 public:
  AssembledSource(std::shared_ptr<Source> source, const Value& cutouts)
      : source_(std::move(source)), graph_(source_->graph()) {
    std::map<std::string, TensorId, std::less<>> tensors;
    for (KeyEntry& entry : walk_keys(graph_))
      tensors.emplace(std::move(entry.key), graph_.vertices[entry.vertex].tensor);
    std::vector<std::string> used;
    for (const auto& [key, list] : cutouts.items()) {
      const auto found = tensors.find(used.emplace_back(key));
      if (found == tensors.end() || found->second == kNoId)
        throw ReplacedError(quote(path()) + " changed while it was being read");
      assembler_.add(found->second, key, cutouts_in(list));
    }
    cut_excluded(graph_, used);
    for (const auto& [key, tensor] : assembler_.finish())
      link(key, graph_.add_tensor_vertex(tensor));
  }

  std::string path() const override { return source_->path(); }
  const Summary& summary() const override { return source_->summary(); }
  const Graph& graph() override { return graph_; }
  Omissions stand_ins() const override { return source_->stand_ins(); }
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    return assembler_.prepare(*source_, requests, options);
  }

 private:
  // Into the innermost dict that the key leads through.
  void link(std::string_view key, VertexId child, VertexId parent = kRoot) {
    for (const Edge& edge : graph_.vertices[parent].children) {
      if (graph_.vertices[edge.child].is_mapping() && !edge.name.empty() && key != edge.name &&
          is_under(key, edge.name))
        return link(relative_key(key, edge.name), child, edge.child);
    }
    graph_.link(parent, std::string(key), child);
  }

  std::shared_ptr<Source> source_;
  Graph graph_;
  Assembler assembler_{graph_};
};

}  // namespace

std::vector<Cutout> cutouts_in(const Value& list) {
  const auto expect_valid = [](bool holds) {
    if (!holds) throw CorruptionError("the record of how a tensor is published is malformed");
  };
  std::vector<Cutout> all;
  for (const Value& row : list.as_list()) {
    const Value::List& fields = row.as_list();
    expect_valid(fields.size() == 7 && fields[6].as_int() >= 0);
    const auto numbers = [&](size_t field) {
      Shape shape;
      for (const Value& number : fields[field].as_list()) shape.push_back(number.as_int());
      return shape;
    };
    Cutout cutout{
        fields[0].as_string(), numbers(1), numbers(2), {numbers(3), numbers(4)}, numbers(5)};
    const auto count = static_cast<size_t>(fields[6].as_int());
    const std::string name = cutout.name;
    const size_t star = name.find('*');
    expect_valid(is_well_formed(cutout) && all.size() + count <= kMaxSections &&
                 (count == 0 || (star != std::string::npos && !cutout.box.origin.empty())));
    if (count == 0) all.push_back(cutout);
    for (size_t i = 0; i < count; ++i) {
      cutout.name = std::string(name).replace(star, 1, std::to_string(i));
      cutout.box.origin[0] = static_cast<int64_t>(i);
      all.push_back(cutout);
    }
  }
  return all;
}

void Assembler::add(TensorId tensor, std::string_view key, const std::vector<Cutout>& cutouts) {
  const TensorSpec saved = graph_.tensors[tensor];
  std::vector<const Box*> boxes;
  for (const Cutout& cutout : cutouts) boxes.push_back(&cutout.box);
  const auto fits = [&](const Box* box) { return lies_within(*box, saved.shape); };
  if (!std::ranges::all_of(boxes, fits) || check_coverage(whole(saved.shape), boxes)) {
    throw MismatchError(formatted("{} is {}, and not of the shape that its library cuts up",
                                  key_text(key), saved.to_string()));
  }
  for (const Cutout& cutout : cutouts) {
    const auto [known, is_new] = by_name_.try_emplace(cutout.name);
    if (is_new) {
      known->second = graph_.add_tensor({saved.dtype, saved.stored_dtype, cutout.shape});
      parts_.emplace_back();
    }
    const TensorSpec& made = graph_.tensors[known->second];
    if (made.dtype != saved.dtype || made.stored_dtype != saved.stored_dtype ||
        made.shape != cutout.shape) {
      throw MismatchError(formatted("{} is a part of {}, but its dtype is not that of the others",
                                    key_text(key), key_text(cutout.name)));
    }
    parts_[known->second - first_].push_back(
        {tensor, cutout, {cutout.origin, along_new_axes(cutout.box.shape, cutout, 1)}});
  }
}

std::vector<std::pair<std::string, TensorId>> Assembler::finish() const {
  std::vector<std::pair<std::string, TensorId>> made;
  for (const std::vector<Part>& parts : parts_) {
    const Cutout& first = parts[0].cutout;
    std::vector<const Box*> boxes;
    for (const Part& part : parts) boxes.push_back(&part.place);
    if (check_coverage(whole(first.shape), boxes)) {
      throw MismatchError(formatted("{} is made of several tensors. Take all of them or none",
                                    key_text(first.name)));
    }
    made.emplace_back(first.name, first_ + made.size());
  }
  return made;
}

Source::Reading Assembler::prepare(Source& source, std::span<const ReadRequest> requests,
                                   const IoOptions& options) const {
  const auto regions = std::make_shared<std::deque<TurnedRegion>>();
  const auto inner = std::make_shared<std::vector<ReadRequest>>();
  const auto add_read = [&](const ReadRequest& request, const Block& block, const Part& part) {
    const std::optional<Box> common = intersect(block.box, part.place);
    if (!common) return;
    const Cutout& cutout = part.cutout;
    const Box in_part = translate(*common, part.place.origin, Shape(common->origin.size()));
    const Shape start(cutout.box.origin.size());
    const Box saved = translate(
        {along_saved_axes(in_part.origin, cutout, 0), along_saved_axes(in_part.shape, cutout, 1)},
        start, cutout.box.origin);
    const Box region = translate(*common, block.box.origin, block.local_origin);
    Array* const array =
        request.array == nullptr ? nullptr : &regions->emplace_back(*request.array, region, cutout);
    inner->push_back({part.tensor, request.key, array, {{saved, start}}});
  };
  for (const ReadRequest& request : requests) {
    if (request.tensor < first_) {
      inner->push_back(request);
      continue;
    }
    for (const Block& block : request.blocks) {
      for (const Part& part : parts_[request.tensor - first_]) add_read(request, block, part);
    }
  }
  return [regions, inner, reading = source.prepare(*inner, options)] { reading(); };
}

std::shared_ptr<Source> assembled_source(std::shared_ptr<Source> source, const Value& cutouts) {
  return std::make_shared<AssembledSource>(std::move(source), cutouts);
}

}  // namespace torchcairn
