#include <algorithm>

#include "interop/archives/readers.h"
#include "interop/archives/zero_buffers.h"
#include "interop/foreign_keys.h"
#include "interop/rank_files.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;
using Entries = std::vector<std::pair<std::string, const Item*>>;

Entries named_entries(const Item* mapping) {
  Entries named;
  if (mapping == nullptr) return named;
  const std::vector<const Item*> entries = mapping->entries();
  for (size_t i = 0; i + 1 < entries.size(); i += 2)
    named.emplace_back(entries[i]->as(Kind::kString).text, entries[i + 1]);
  return named;
}

ZeroParameter parameter_of_shape(std::string name, const Item& sizes) {
  Shape shape = sizes.sizes();
  if (!is_storable(shape, sizeof(double)))
    throw CorruptionError(key_text(name) + " has no valid shape");
  return {std::move(name), std::move(shape)};
}

// What one rank's file of the optimizer holds.
struct ZeroState {
  explicit ZeroState(const RankFile& file)
      : top(needed_entry(file.root(), "optimizer_state_dict")),
        is_by_parameter(entry_of(top, "fp32_flat_groups") != nullptr),
        masters(needed_entry(
            top, is_by_parameter ? "fp32_flat_groups" : "single_partition_of_fp32_groups")),
        inner(
            needed_entry(top, is_by_parameter ? "optimizer_state_dict" : "base_optimizer_state")) {}

  // An elastic checkpoint has a list instead, and no options.
  bool has_groups() const { return inner.is_mapping(); }
  Entries slots_of(size_t buffer) const {
    const std::vector<const Item*> all =
        has_groups() ? needed_entry(inner, "state").entries() : std::vector<const Item*>();
    for (size_t i = 0; i + 1 < all.size(); i += 2) {
      if (std::cmp_equal(all[i]->as(Kind::kInt).number, buffer)) return named_entries(all[i + 1]);
    }
    return {};
  }
  int64_t ranks() const {
    const Item& count = needed_entry(top, "partition_count");
    return (count.kind == Kind::kList ? count.part(0) : count).as(Kind::kInt).number;
  }

  const Item& top;
  bool is_by_parameter;
  const Item& masters;
  const Item& inner;
};

class ZeroReader {
 public:
  ZeroReader(Contents& contents, FileSet& files, const std::vector<Location>& locations)
      : contents_(contents), files_(files) {
    for (const Location& it : locations)
      (it.name().ends_with(kZeroOptimizerSuffix) ? optimizers_ : models_).push_back(it);
    model_.emplace(contents, files, models_.at(0));
    optimizer_.emplace(contents, files, optimizers_.at(0));
    optimizer_->reading([&] { state_.emplace(*optimizer_); });
  }

  int read() {
    contents_.graph.add({.kind = VertexKind::kDict});
    check_ranks();
    model_->reading([&] { list_parameters(); });
    for (size_t rank = 0; rank < optimizers_.size(); ++rank)
      with_file(*optimizer_, optimizers_, rank, &ZeroReader::take_buffers);
    for (size_t rank = 0; state_->is_by_parameter && rank < models_.size(); ++rank)
      with_file(*model_, models_, rank, &ZeroReader::take_frozen);
    naming_failure(models_[0].directory().path(), [&] {
      place_parameters();
      contents_.graph.link(kRoot, "model", add_model());
      contents_.graph.link(kRoot, "optimizer", add_optimizer());
    });
    return static_cast<int>(optimizers_.size());
  }

 private:
  void with_file(const RankFile& first, const std::vector<Location>& locations, size_t rank,
                 void (ZeroReader::*take)(const RankFile&)) {
    std::optional<RankFile> other;
    const RankFile& file = rank == 0 ? first : other.emplace(contents_, files_, locations[rank]);
    file.reading([&] { (this->*take)(file); });
  }

  void check_ranks() const {
    const int64_t ranks = optimizer_->reading([&] { return state_->ranks(); });
    const Location& last = optimizers_.back();
    if (ranks > std::ssize(optimizers_)) {
      const std::string name = renamed_for_rank(last.name(), std::ssize(optimizers_));
      throw CorruptionError(formatted("{} is missing, of {} ranks' files",
                                      (last.directory() / name).quoted(), ranks));
    }
    if (ranks < std::ssize(optimizers_)) {
      throw CorruptionError(formatted("{} is left from another save, since this one had {} ranks",
                                      last.quoted(), ranks));
    }
    if (state_->is_by_parameter && models_.size() != optimizers_.size())
      throw CorruptionError(models_.back().quoted() +
                            " is not of the same save as the other files");
  }

  void list_parameters() {
    for (const Item* shapes : needed_entry(model_->root(), "param_shapes").as(Kind::kList).parts) {
      ZeroBuffer& buffer = buffers_.emplace_back();
      for (auto& [name, sizes] : named_entries(shapes)) {
        contents_.enter({}, name);
        buffer.parameters.push_back(parameter_of_shape(std::move(name), *sizes));
      }
    }
    if (!state_->is_by_parameter) return;
    for (auto& [name, sizes] : named_entries(entry_of(model_->root(), "frozen_param_shapes")))
      frozen_.push_back({{parameter_of_shape(std::move(name), *sizes)}, {}, {}});
  }

  void take_buffers(const RankFile& file) {
    const ZeroState own(file);
    if (own.is_by_parameter != state_->is_by_parameter || own.ranks() != state_->ranks())
      file.refuse_as_foreign(*optimizer_, "their stage or their number of ranks");
    if (own.masters.parts.size() != buffers_.size())
      file.refuse_as_foreign(*model_, "their groups");
    for (size_t i = 0; i < buffers_.size(); ++i) {
      ZeroBuffer& buffer = buffers_[i];
      const View& masters = buffer.masters.emplace_back(file.view_of(own.masters.part(i)));
      const int64_t excess = volume(masters.shape) - volume(buffer.masters[0].shape);
      if (own.is_by_parameter ? excess != 0 : excess > 0)
        file.refuse_as_foreign(*optimizer_, "their sizes");
      const Entries slots = own.slots_of(i);
      const Entries firsts = state_->slots_of(i);
      if (!std::ranges::equal(std::views::keys(slots), std::views::keys(firsts)))
        file.refuse_as_foreign(*optimizer_, "their optimizer's state");
      for (size_t slot = 0; slot < slots.size(); ++slot) {
        const auto& [name, item] = slots[slot];
        if (name != "step" && is_tensor(*item) && file.view_of(*item).shape.size() == 1) {
          buffer.slots[name].push_back(file.view_of(*item));
        } else if (name == "step" &&
                   file.likeness_of(*item) != optimizer_->likeness_of(*firsts[slot].second)) {
          file.refuse_as_foreign(*optimizer_, "their step");
        }
      }
    }
  }

  void take_frozen(const RankFile& file) {
    if (needed_entry(file.root(), "global_steps").number !=
        needed_entry(model_->root(), "global_steps").number)
      file.refuse_as_foreign(*model_, "their step");
    const Entries fragments = named_entries(entry_of(file.root(), "frozen_param_fragments"));
    if (fragments.size() != frozen_.size())
      file.refuse_as_foreign(*model_, "their frozen parameters");
    for (size_t i = 0; i < frozen_.size(); ++i)
      frozen_[i].masters.push_back(file.view_of(*fragments[i].second));
  }

  void place_parameters() {
    const Item* gaps = entry_of(state_->top, "param_alignment_paddings");
    for (size_t i = 0; i < buffers_.size(); ++i) {
      std::vector<int64_t> own;
      for (const Item* gap : gaps != nullptr ? gaps->part(i).parts : std::vector<const Item*>())
        own.push_back(gap->number);
      state_->is_by_parameter ? buffers_[i].place_by_parameter()
                              : buffers_[i].place_end_to_end(own);
    }
    for (ZeroBuffer& frozen : frozen_) frozen.place_by_parameter();
  }

  VertexId add_model() {
    std::map<std::string, VertexId> weights;
    for (const auto* buffers : {&buffers_, &frozen_}) {
      for (const ZeroBuffer& buffer : *buffers) {
        for (const ZeroParameter& parameter : buffer.parameters)
          weights[parameter.name] = add_fragments(contents_, parameter, buffer.masters);
      }
    }
    const Item* shared = entry_of(model_->root(), "shared_params");
    for (const auto& [name, first] : named_entries(shared)) {
      if (const auto found = weights.find(std::string(first->text)); found != weights.end())
        weights.try_emplace(name, contents_.graph.add_tensor_vertex(tensor_at(found->second)));
    }
    Vertex model{.kind = VertexKind::kModule, .value = Value::dict({})};
    for (const auto& [name, item] : named_entries(&needed_entry(model_->root(), "module"))) {
      const auto known = weights.extract(name);
      model.children.push_back(
          {name, known ? known.mapped() : model_->add(*item, contents_.enter({"model"}, name))});
    }
    for (const auto& [name, vertex] : weights) model.children.push_back({name, vertex});
    const std::vector<Edge> as_saved = model.children;
    drop_wrappers(model);
    for (size_t i = 0; i < as_saved.size(); ++i)
      keys_[as_saved[i].name] = "model." + model.children[i].name;
    return contents_.graph.add(std::move(model));
  }

  TensorId tensor_at(VertexId vertex) const { return contents_.graph.vertices[vertex].tensor; }

  VertexId add_optimizer() {
    if (!state_->has_groups())
      return contents_.add_stand_in("it was saved with elastic_checkpoint, without its options");
    Graph& graph = contents_.graph;
    const VertexId optimizer = graph.add({.kind = VertexKind::kOptimizer});
    const VertexId slots = graph.add({.kind = VertexKind::kDict});
    const VertexId groups = graph.add({.kind = VertexKind::kList});
    graph.link(optimizer, "state", slots);
    graph.link(optimizer, "param_groups", groups);
    for (const Item* group : needed_entry(state_->inner, "param_groups").as(Kind::kList).parts) {
      const VertexId options = graph.add({.kind = VertexKind::kDict});
      graph.link(groups, graph.vertices[groups].children.size(), options);
      for (const auto& [name, item] : named_entries(group)) {
        const Place place = contents_.enter({"optimizer.param_groups"}, name);
        if (name == "param_names")
          continue;  // They were those of the parameters, not of the buffers.
        graph.link(options, name,
                   name == "params" ? add_members(*item, slots) : optimizer_->add(*item, place));
      }
    }
    graph.link(optimizer, "_engine", add_engine());
    return optimizer;
  }

  // The keys of the parameters in these buffers. Their slots go to `state`.
  VertexId add_members(const Item& numbers, VertexId state) {
    Value::List keys;
    for (const Item* number : numbers.as(Kind::kList).parts) {
      const auto place = static_cast<size_t>(number->as(Kind::kInt).number);
      if (place >= buffers_.size()) throw CorruptionError("a group has a buffer that is not there");
      const Entries slots = state_->slots_of(place);
      for (const ZeroParameter& parameter : buffers_[place].parameters) {
        const std::string& key = keys_.at(parameter.name);
        keys.emplace_back(contents_.enter({}, key).key);
        if (slots.empty()) continue;
        const VertexId own = contents_.graph.add({.kind = VertexKind::kDict});
        contents_.graph.link(state, key, own);
        for (const auto& [name, item] : slots)
          contents_.graph.link(own, name, add_slot(buffers_[place], parameter, name, *item));
      }
    }
    return contents_.graph.add(
        {.value = Value::list(std::move(keys)), .type_name = std::string(kParameterListType)});
  }

  VertexId add_slot(const ZeroBuffer& buffer, const ZeroParameter& parameter,
                    const std::string& name, const Item& item) {
    const Place place = contents_.enter({"optimizer.state"}, name);
    if (const auto views = buffer.slots.find(name); views != buffer.slots.end()) {
      if (views->second.size() != buffer.masters.size())
        throw CorruptionError("its ranks differ in " + quote(name));
      return add_fragments(contents_, parameter, views->second);
    }
    if (!is_tensor(item)) return optimizer_->add(item, place);
    const View view = optimizer_->view_of(item);
    if (!view.shape.empty()) return contents_.add_stand_in("it is of no one parameter");
    // A count that all had as one tensor would be restored as one, and count for each of them.
    return contents_.add_tiled(view.dtype, {}, {{whole({}), view}});
  }

  VertexId add_engine() {
    Graph& graph = contents_.graph;
    const VertexId annex =
        graph.add({.kind = VertexKind::kDict, .type_name = std::string(kAnnexType)});
    const Place place{"optimizer._engine"};
    for (const char* name : {"global_steps", "global_samples", "skipped_steps", "lr_scheduler"}) {
      if (const Item* item = entry_of(model_->root(), name))
        graph.link(annex, name, model_->add(*item, contents_.enter(place, name)));
    }
    const Item* scaler = entry_of(state_->top, "loss_scaler");
    if (scaler == nullptr || scaler->find("cur_iter") == nullptr) return annex;
    const VertexId scale = graph.add({.kind = VertexKind::kDict});
    graph.link(annex, "loss_scale", scale);
    for (const char* name : {"cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis"})
      graph.link(scale, name, optimizer_->add(scaler->attribute(name), place));
    return annex;
  }

  Contents& contents_;
  FileSet& files_;
  std::vector<Location> models_;
  std::vector<Location> optimizers_;
  std::optional<RankFile> model_;  // These three are rank 0's.
  std::optional<RankFile> optimizer_;
  std::optional<ZeroState> state_;
  std::vector<ZeroBuffer> buffers_;
  std::vector<ZeroBuffer> frozen_;           // At stage 3, each parameter by itself.
  std::map<std::string, std::string> keys_;  // By DeepSpeed's names.
};

}  // namespace

int read_zero(Contents& contents, FileSet& files, const std::vector<Location>& locations) {
  contents.producer = "DeepSpeed";
  contents.asides["[client state]"] = "it is in the model's file, beside DeepSpeed's configuration";
  return ZeroReader(contents, files, locations).read();
}

}  // namespace torchcairn::archives
