#include "interop/archives/optimizer.h"

#include <algorithm>
#include <set>

#include "format/little_endian.h"

namespace torchcairn::archives {
namespace {

// The attributes "<name>/0", "<name>/1" and so on, which are written in that order.
std::vector<const Item*> numbered_attributes(Contents& contents, const Item& object,
                                             const std::string& name) {
  std::vector<const Item*> items;
  for (const auto& [own, item] : object.attributes()) {
    contents.spend(sizeof(Item));
    if (own == name + "/" + std::to_string(items.size())) items.push_back(item);
  }
  return items;
}

// Python's optimizers count in a tensor, and so do torchcairn's checkpoints of those of C++.
VertexId add_step_count(Contents& contents, int64_t count) {
  const bool fits_float = count <= int64_t{1} << 24;
  std::string bytes;
  fits_float ? append_fixed(bytes, static_cast<float>(count))
             : append_fixed(bytes, static_cast<double>(count));
  return contents.add_scalar(fits_float ? DType::kFloat32 : DType::kFloat64, std::move(bytes));
}

// Options, or the slots of one parameter.
VertexId add_fields(Contents& contents, ItemReader& items, const Item& object, const Place& place,
                    bool are_slots) {
  const VertexId vertex = contents.graph.add({.kind = VertexKind::kDict});
  for (const auto& [name, item] : object.attributes()) {
    const Place inner = contents.enter(place, name);
    const bool is_step = are_slots && name == "step" && item->kind == Item::Kind::kInt;
    contents.graph.link(vertex, std::string(name),
                        is_step ? add_step_count(contents, item->number) : items.add(*item, inner));
  }
  return vertex;
}

}  // namespace

bool is_optimizer_attribute(std::string_view name) {
  return name == "pytorch_version" || name == "state" || name == "param_groups";
}

bool is_optimizer(const Item::Attributes& attributes) {
  const auto is_version = [](const auto& attribute) {
    return attribute.first == "pytorch_version" && attribute.second->text == "1.5.0";
  };
  return std::ranges::any_of(attributes, is_version) &&
         std::ranges::count_if(attributes | std::views::keys, is_optimizer_attribute) == 3;
}

VertexId add_optimizer(Contents& contents, ItemReader& items, const Item& object,
                       const Place& place) {
  Graph& graph = contents.graph;
  const VertexId vertex = graph.add({.kind = VertexKind::kOptimizer});
  const VertexId state = graph.add({.kind = VertexKind::kDict});
  const VertexId groups = graph.add({.kind = VertexKind::kList});
  graph.link(vertex, "state", state);
  graph.link(vertex, "param_groups", groups);
  const Place state_place = contents.enter(place, "state");
  const Place groups_place = contents.enter(place, "param_groups");

  std::map<std::string_view, const Item*> slots;
  for (const auto& [address, item] : object.attribute("state").attributes()) {
    contents.enter(state_place, address);
    slots.emplace(address, item);
  }
  std::set<std::string_view> owners;
  size_t position = 0;
  for (const Item* group :
       numbered_attributes(contents, object.attribute("param_groups"), "param_groups")) {
    Value::List positions;
    for (const Item* parameter : numbered_attributes(contents, *group, "params")) {
      const std::string_view address = parameter->as(Item::Kind::kString).text;
      owners.insert(address);
      if (const auto found = slots.find(address); found != slots.end()) {
        const Place inner = contents.enter(state_place, std::to_string(position));
        graph.link(state, position, add_fields(contents, items, *found->second, inner, true));
      }
      positions.emplace_back(position++);
    }
    const size_t number = graph.vertices[groups].children.size();
    const VertexId options =
        add_fields(contents, items, group->attribute("options"),
                   contents.enter(groups_place, std::to_string(number)), false);
    graph.link(options, "params",
               graph.add({.value = Value::list(std::move(positions)),
                          .type_name = std::string(kParameterListType)}));
    graph.link(groups, number, options);
  }
  for (const std::string_view address : slots | std::views::keys) {
    if (!owners.contains(address))
      contents.passed_over[join_keys(state_place.key, address)] = "no group has its parameter";
  }
  return vertex;
}

}  // namespace torchcairn::archives
