#include "interop/archives/values.h"

#include <algorithm>

#include "base/text.h"
#include "interop/archives/numpy.h"
#include "interop/archives/plain.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;

// A list of nothing else is one value, as in a save.
bool is_scalar_item(const Item* item) {
  return item->kind <= Kind::kBytes || (item->kind == Kind::kGlobal && item->module == "torch") ||
         item->is_a("builtins.complex") || item->is_a("torch.device") ||
         item->is_a("builtins.bytes") || item->is_a("_codecs.encode");
}

// A torch.nn.Module of any class.
bool is_pickled_module(const Item& item) {
  return item.kind == Kind::kObject &&
         std::ranges::all_of(std::array{"_parameters", "_buffers", "_modules"},
                             [&](const char* it) {
                               return item.find(it) != nullptr && item.find(it)->is_mapping();
                             });
}

bool has_only_names_as_keys(const std::vector<const Item*>& entries) {
  for (size_t i = 0; i < entries.size(); i += 2) {
    if (entries[i]->kind != Kind::kString && entries[i]->kind != Kind::kInt) return false;
  }
  return true;
}

std::set<std::string> transient_buffers(Contents& contents, const Item& module) {
  const Item* listed = module.find("_non_persistent_buffers_set");
  const Value all = listed != nullptr ? plain_value(contents, *listed).value_or(Value()) : Value();
  std::set<std::string> names;
  for (const Value& name : all.kind() == Value::Kind::kList ? all.as_list() : Value::List()) {
    if (name.kind() == Value::Kind::kString) names.insert(name.as_string());
  }
  return names;
}

}  // namespace

VertexId ItemReader::add(const Item& item, const Place& place) {
  const auto known = shared_.find(&item);
  return known != shared_.end() ? known->second : add_new(item, place);
}

VertexId ItemReader::add_new(const Item& item, const Place& place) {
  if (is_tensor(item)) return tensors_.add(item, place);
  if (item.kind == Kind::kList || item.kind == Kind::kTuple || item.is_a("collections.deque"))
    return add_sequence(item, place);
  if (item.is_mapping()) return add_mapping(item, place);
  if (item.is_a("argparse.Namespace") || item.is_a("types.SimpleNamespace"))
    return add_namespace(item, place);
  if (const std::optional<VertexId> array = add_numpy_tensor(contents_, item, place.key))
    return shared_[&item] = *array;
  if (std::optional<Value> value = plain_value(contents_, item))
    return contents_.graph.add_value(std::move(*value));
  if (item.kind == Kind::kStorage) return contents_.add_unknown("it is a bare storage");
  contents_.spend(item.state != nullptr ? item.state->parts.size() : 0);
  if (!is_pickled_module(item)) {
    return contents_.add_unknown(formatted(
        "it holds a pickled {}, and unpickling that could run code", quote(item.global_name())));
  }
  const VertexId vertex = shared_[&item] = contents_.add_module(item.global_name());
  contents_.asides["[modules]"] = "of a pickled module, only parameters and buffers are state";
  add_weights(vertex, place.key, item, place);
  return vertex;
}

VertexId ItemReader::add_container(const Item& item, Vertex vertex) {
  const VertexId id = contents_.graph.add(std::move(vertex));
  // All empty tuples are one item.
  if (item.kind != Kind::kTuple || !item.parts.empty()) shared_[&item] = id;
  return id;
}

VertexId ItemReader::add_sequence(const Item& item, const Place& place) {
  Vertex sequence{.kind = item.kind == Kind::kTuple ? VertexKind::kTuple : VertexKind::kList};
  if (item.kind == Kind::kObject) {
    sequence.type_name = item.global_name();
    const std::vector<const Item*>& given = item.arguments->parts;
    if (!given.empty() && !given[0]->parts.empty())
      return contents_.add_unknown("it is a deque from Python 2");
    if (given.size() > 1 && given[1]->kind == Kind::kInt) sequence.value = given[1]->number;
  } else if (!item.parts.empty() && std::ranges::all_of(item.parts, is_scalar_item)) {
    if (std::optional<Value> values = plain_value(contents_, item))
      return contents_.graph.add_value(std::move(*values));
  }
  const VertexId vertex = add_container(item, std::move(sequence));
  for (size_t i = 0; i < item.parts.size(); ++i)
    contents_.graph.link(vertex, i, add(item.part(i), contents_.enter(place, std::to_string(i))));
  return vertex;
}

VertexId ItemReader::add_mapping(const Item& item, const Place& place) {
  const std::vector<const Item*> entries = item.entries();
  contents_.spend(entries.size());
  if (!has_only_names_as_keys(entries)) {
    std::optional<Value> value = plain_value(contents_, item);
    return value ? contents_.graph.add_value(std::move(*value))
                 : contents_.add_unknown("its keys are neither strings nor integers");
  }
  Vertex mapping{.kind = VertexKind::kDict};
  if (item.kind == Kind::kObject) mapping.type_name = item.global_name();
  if (item.is_a("collections.defaultdict") && !item.arguments->parts.empty() &&
      item.argument(0).module == "builtins")
    mapping.value = item.argument(0).text.substr(0, 32);
  if (item.state != nullptr && !item.state->parts.empty()) {
    const Item* metadata = item.state->parts.size() == 2 ? item.find("_metadata") : nullptr;
    std::optional<Value> versions = metadata != nullptr ? versions_in(*metadata) : std::nullopt;
    if (!versions) return contents_.add_unknown("it is a dict with attributes");
    mapping = {.kind = VertexKind::kModule, .value = std::move(*versions)};
  }
  const VertexId vertex = add_container(item, std::move(mapping));
  add_children(vertex, entries, place);
  return vertex;
}

VertexId ItemReader::add_namespace(const Item& item, const Place& place) {
  const VertexId vertex =
      add_container(item, {.kind = VertexKind::kRecord, .type_name = item.global_name()});
  if (item.state != nullptr) add_children(vertex, item.state->as(Kind::kDict).parts, place);
  return vertex;
}

void ItemReader::add_children(VertexId vertex, const std::vector<const Item*>& entries,
                              const Place& place) {
  for (size_t i = 0; i < entries.size(); i += 2) {
    const Item& key = *entries[i];
    const bool is_integer = key.kind == Kind::kInt;
    std::string name = is_integer ? std::to_string(key.number) : std::string(key.text);
    const VertexId child = add(*entries[i + 1], contents_.enter(place, name));
    contents_.graph.vertices[vertex].children.push_back({std::move(name), child, is_integer});
  }
}

// As in a state dict, the tensors of submodules are the entries of the outermost, at `key`.
void ItemReader::add_weights(VertexId vertex, const std::string& key, const Item& module,
                             const Place& place) {
  contents_.spend(module.state->parts.size());
  // A quantized module's state dict is made by code, of weights that are packed.
  if (module.module.find("quantized") != std::string_view::npos ||
      module.find("_packed_params") != nullptr) {
    const VertexId stand_in = contents_.add_stand_in(
        formatted("it is a pickled {}, whose weights only its own code can unpack",
                  quote(module.global_name())));
    contents_.graph.link(
        vertex, place.key == key ? "_packed_params" : std::string(relative_key(place.key, key)),
        stand_in);
    return;
  }
  const std::set<std::string> transient = transient_buffers(contents_, module);
  for (const std::string_view kind : {"_parameters", "_buffers", "_modules"}) {
    const std::vector<const Item*> entries = module.attribute(kind).entries();
    for (size_t i = 0; i < entries.size(); i += 2) {
      const std::string name(entries[i]->as(Kind::kString).text);
      const Item& item = *entries[i + 1];
      const Place inner = contents_.enter(place, name);
      if (item.kind == Kind::kNone || (kind == "_buffers" && transient.contains(name))) continue;
      if (kind == "_modules" && is_pickled_module(item)) {
        add_weights(vertex, key, item, inner);
      } else {
        contents_.graph.link(vertex, std::string(relative_key(inner.key, key)), add(item, inner));
      }
    }
  }
}

// A state dict's _metadata in short: an entry that is only a version is that number.
std::optional<Value> ItemReader::versions_in(const Item& metadata) {
  const std::optional<Value> all = plain_value(contents_, metadata);
  if (!all || !all->is_dict()) return std::nullopt;
  Value::List flat = all->as_list();
  for (size_t i = 0; i < flat.size(); i += 2) {
    if (flat[i].kind() != Value::Kind::kString) return std::nullopt;
    Value& entry = flat[i + 1];
    if (entry.is_dict() && entry.as_list().size() == 2 && entry.as_list()[0] == Value("version"))
      entry = Value(entry.as_list()[1]);
  }
  return Value::list(std::move(flat)).with_type("dict");
}

}  // namespace torchcairn::archives
