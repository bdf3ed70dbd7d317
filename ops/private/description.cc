#include "private/description.h"

#include "adapters/script.h"
#include "adapters/script_values.h"
#include "base/text.h"
#include "graph/marks.h"
#include "private/task.h"
#include "private/wire.h"

namespace torchcairn::ops {
namespace {

void raise_refusals(const Graph& graph, const std::map<VertexId, std::exception_ptr>& of_tensors,
                    const Strings& exclude) {
  const Selection wanted({}, exclude);
  for (const KeyEntry& entry : walk_keys(graph, {.choose_rank = own_rank})) {
    const Vertex& vertex = graph.vertices[entry.vertex];
    if (vertex.type_name != kRefusedType || wanted.of(entry.key) == Selected::kNo) continue;
    if (!vertex.value.is_none()) {
      // Only now do slots have the keys of their parameters.
      std::string error = vertex.value.as_string();
      if (error.find(key_text(entry.key)) == std::string::npos)
        error += formatted(". Its key is {}", quote(entry.key));
      std::rethrow_exception(to_exception(error));
    }
    if (!of_tensors.contains(entry.vertex)) continue;
    try {
      std::rethrow_exception(of_tensors.at(entry.vertex));
    } catch (const CheckpointError& error) {
      with_key(error, entry.key);
    }
  }
}

void add_annex_of_files(Graph& graph,
                        const std::vector<std::pair<std::string, TensorId>>& tensors) {
  if (tensors.empty()) return;
  const VertexId annex =
      graph.add({.kind = VertexKind::kDict, .type_name = std::string(kAnnexType)});
  graph.link(kRoot, "_files", annex);
  for (const auto& [key, id] : tensors) graph.link(annex, key, graph.add_tensor_vertex(id));
}

// The time for each tensor goes to waiting for its few scattered records.
void prefetch_after(const std::vector<at::Tensor>& tensors, size_t position) {
  constexpr size_t kAhead = 8;
  if (position + 2 * kAhead >= tensors.size()) return;
  const auto* later =
      reinterpret_cast<const char*>(tensors[position + 2 * kAhead].unsafeGetTensorImpl());
  for (size_t offset = 0; offset < sizeof(c10::TensorImpl); offset += 64)
    __builtin_prefetch(later + offset);
  const c10::TensorImpl& sooner = *tensors[position + kAhead].unsafeGetTensorImpl();
  __builtin_prefetch(sooner.unsafe_storage().unsafeGetStorageImpl());
  __builtin_prefetch(reinterpret_cast<const char*>(sooner.unsafe_storage().unsafeGetStorageImpl()) +
                     64);
  __builtin_prefetch(*reinterpret_cast<const void* const*>(&sooner.version_counter()));
}

void check(const DescribedState& state) {
  if (state.failure) std::rethrow_exception(state.failure);
  if (state.live.graph.vertices.empty() && !state.live.sketch)
    throw InvalidArgumentError("no state has been described");
}

}  // namespace

int64_t StateDescription::add_layout(const Strings& names, const Ints& sizes, const Ints& ranks,
                                     const std::vector<Ints>& placements,
                                     const Maybe<Ints>& coordinate, bool is_literal) {
  std::vector<Placement> placed;
  for (const Ints& numbers : placements) {
    placed.push_back(numbers.empty() ? Placement::replicate()
                                     : Placement::strided_shard(numbers.at(0), numbers.at(1)));
  }
  partitions_.push_back({[layout = Layout(Mesh(names, sizes, ranks), placed), coordinate,
                          is_literal](const Shape& whole, const at::Tensor&) {
    return Sharding::of(layout, whole, coordinate, is_literal);
  }});
  return std::ssize(partitions_) - 1;
}

int64_t StateDescription::add_boxes(const std::vector<Ints>& origins,
                                    const std::vector<Ints>& shapes) {
  std::vector<Box> boxes;
  for (size_t i = 0; i < origins.size(); ++i) boxes.push_back({origins[i], shapes.at(i)});
  partitions_.push_back({[boxes](const Shape& whole, const at::Tensor& local) {
    return Sharding::of(boxes, whole, local.sizes().vec());
  }});
  return std::ssize(partitions_) - 1;
}

int64_t StateDescription::add_parts(const std::vector<Ints>& origins,
                                    const std::vector<at::Tensor>& parts) {
  auto& own = partitions_.emplace_back().parts;
  for (size_t i = 0; i < origins.size(); ++i) own.emplace_back(origins[i], parts.at(i));
  return std::ssize(partitions_) - 1;
}

void StateDescription::set_tensors(std::vector<at::Tensor> tensors, std::string traits,
                                   const std::string& shards, const std::string& partitions,
                                   const c10::Dict<int64_t, Ints>& shapes) {
  tensors_ = std::move(tensors);
  traits_ = std::move(traits);
  places_.resize(tensors_.size());
  const std::vector<int32_t> numbers = unpacked(partitions);
  size_t next = 0;
  for (const int32_t position : unpacked(shards))
    places_.at(position).partition = numbers.at(next++);
  for (const auto& shape : shapes) wholes_[shape.key()] = shape.value();
}

void StateDescription::set_owners(std::vector<at::Tensor> owners, const std::string& positions) {
  owners_ = std::move(owners);
  for (const int32_t position : unpacked(positions)) {
    const auto number = static_cast<int32_t>(earlier_owners_.size());
    earlier_owners_.push_back(std::exchange(places_.at(position).last_owner, number));
  }
}

const std::shared_ptr<const Sharding>& StateDescription::Partition::sharding(
    const Shape& whole, const at::Tensor& local) {
  for (auto [known, end] = by_whole.equal_range(whole); known != end; ++known) {
    if (local.sizes() == known->second.first) return known->second.second;
  }
  auto made = std::make_shared<const Sharding>(sharding_of(whole, local));
  return by_whole.emplace(whole, std::pair(local.sizes().vec(), std::move(made)))->second.second;
}

TensorId StateDescription::add_tensor(size_t position, TensorAdder& adder) {
  const at::Tensor& tensor = tensors_.at(position);
  const Place& place = places_.at(position);
  const TensorTraits traits = to_traits(static_cast<uint8_t>(traits_.at(position)), kTensorTraits);
  const auto add_shard = [&](Partition& partition) {
    const auto given = wholes_.find(position);
    const at::IntArrayRef whole =
        given != wholes_.end() ? given->second : owners_.at(place.last_owner).sizes();
    whole_.assign(whole.begin(), whole.end());
    return partition.sharding_of ? adder.add(tensor, traits, partition.sharding(whole_, tensor))
                                 : adder.add_parts(tensor, whole_, partition.parts, traits);
  };
  const TensorId id =
      place.partition < 0 ? adder.add(tensor, traits) : add_shard(partitions_.at(place.partition));
  if (id == state_->positions.size()) state_->positions.push_back(static_cast<int64_t>(position));
  for (int32_t owner = place.last_owner; owner >= 0; owner = earlier_owners_[owner])
    adder.watch(id, owners_.at(owner));
  return id;
}

void StateDescription::add_file(std::string name, std::string pickle, const Strings& names,
                                std::vector<at::Tensor> tensors) {
  LibraryFile& file = state_->live.files.emplace_back(std::move(name), std::move(pickle));
  for (const std::string& own : names) file.tensors.emplace_back(own, kNoId);
  std::ranges::move(tensors, std::back_inserter(tensors_of_files_));
}

std::vector<std::pair<std::string, TensorId>> StateDescription::add_tensors_of_files(
    TensorAdder& adder) {
  std::vector<TensorSpec>& specs = state_->live.graph.tensors;
  std::vector<std::pair<std::string, TensorId>> lacking;
  size_t next = 0;
  for (LibraryFile& file : state_->live.files) {
    for (auto& [name, id] : file.tensors) {
      const size_t known = specs.size();
      // So that a tensor which the state has stays as steady as it is.
      id = adder.add(tensors_of_files_.at(next++), {.steady = true});
      if (id < known) continue;
      specs[id].traits.steady = false;
      lacking.emplace_back(join_keys(file.name, name), id);
    }
  }
  return lacking;
}

void StateDescription::set_doubles(int64_t place, const at::Tensor& doubles) {
  const std::string_view bytes(static_cast<const char*>(doubles.const_data_ptr()),
                               doubles.nbytes());
  doubles_[place] = Value(bytes).with_type(std::string(kPackedDoublesType));
}

void StateDescription::set_rows(const std::string& heads, const std::string& children,
                                std::string labels, const std::string& values, bool has_refusals,
                                const Maybe<Strings>& exclude) {
  LiveState& live = state_->live;
  live.graph.tensors.reserve(tensors_.size());
  live.tensors.reserve(tensors_.size());
  TensorAdder adder(live, will_copy_);
  Rows rows(heads, children, std::move(labels));
  std::map<size_t, std::exception_ptr> refused;  // By position. Only the graph knows their keys.
  rows.resolve_tensors([&](size_t position) {
    prefetch_after(tensors_, position);
    try {
      return add_tensor(position, adder);
    } catch (const CheckpointError&) {
      refused[position] = std::current_exception();
      return kNoId;
    }
  });

  Sketch sketch{.hash = rows.hash(), .values = from_wire(values).into_list(), .add_vertices = {}};
  for (auto& [place, doubles] : doubles_) sketch.values.at(place) = std::move(doubles);
  const auto refused_vertices = std::make_shared<std::map<VertexId, size_t>>();
  sketch.add_vertices = [rows = std::move(rows), lacking = add_tensors_of_files(adder),
                         refused_vertices](LiveState& state) {
    *refused_vertices = rows.add_vertices(state.graph, std::move(state.sketch->values));
    add_annex_of_files(state.graph, lacking);
  };
  live.sketch = std::move(sketch);
  if (!has_refusals && refused.empty()) return;

  live.draw_sketch();
  for (const auto& [vertex, position] : *refused_vertices) refusals_[vertex] = refused.at(position);
  if (exclude && !keeps_refusals_) raise_refusals(live.graph, refusals_, *exclude);
}

void StateDescription::exclude(const KeyChoice& keys, bool cuts) {
  const Graph& graph = state_->get().graph;
  Strings found = keys.resolved(graph).exclude;
  if (!keeps_refusals_) raise_refusals(graph, refusals_, found);
  if (cuts) state_->live.excluded = std::move(found);
}

void StateDescription::fail(const std::string& error) { state_->failure = to_exception(error); }

void StateDescription::release() {
  state_ = std::make_shared<DescribedState>();
  tensors_.clear();
  tensors_of_files_.clear();
  partitions_.clear();
  owners_.clear();
}

LiveState& DescribedState::get() {
  check(*this);
  live.draw_sketch();
  return live;
}

LiveState DescribedState::take_for_save() {
  check(*this);
  return std::exchange(live, {});
}

std::exception_ptr to_exception(const std::string& error) {
  try {
    rethrow_typed(std::runtime_error(error));
    throw CheckpointError(error);
  } catch (const CheckpointError&) {
    return std::current_exception();
  }
}

void define_description(torch::Library& library) {
  library.class_<StateDescription>("_Description")
      .def(torch::init<>())
      .def("add_layout", &StateDescription::add_layout)
      .def("add_boxes", &StateDescription::add_boxes)
      .def("add_parts", &StateDescription::add_parts)
      .def("set_tensors", &StateDescription::set_tensors)
      .def("set_owners", &StateDescription::set_owners)
      .def("add_file", &StateDescription::add_file)
      .def("set_rows",
           [](const Pointer<StateDescription>& self, std::string heads, std::string children,
              std::string labels, std::string values, bool has_refusals, Maybe<Strings> exclude) {
             return task(
                 [=] { self->set_rows(heads, children, labels, values, has_refusals, exclude); });
           })
      .def("set_doubles", &StateDescription::set_doubles)
      .def("exclude",
           [](const Pointer<StateDescription>& self, const Pointer<KeyArguments>& keys, bool cuts) {
             return task([=] { self->exclude(KeyArguments::choice_of(keys), cuts); });
           })
      .def("only_look", &StateDescription::only_look)
      .def("keep_refusals", &StateDescription::keep_refusals)
      .def("fail", &StateDescription::fail)
      .def("release", &StateDescription::release)
      .def_static("script_extras",
                  [](const c10::IValue& module, const std::string& key, bool is_restoring) {
                    ScriptExtras extras = script_extras(module.toObject(), key, is_restoring);
                    return std::tuple(c10::IValue(extras.annexes), std::move(extras.buffers));
                  })
      .def_static("restore_script_annex",
                  [](const c10::IValue& module, const std::string& name, const c10::IValue& saved) {
                    restore_script_annex(module.toObject(), name, state_from_tuples(saved));
                  });
}

}  // namespace torchcairn::ops
