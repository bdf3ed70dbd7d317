#include "adapters/archives.h"

#include <torch/csrc/jit/frontend/script_type_parser.h>

#include "adapters/private_member.h"
#include "adapters/script_values.h"
#include "base/limits.h"
#include "base/text.h"

namespace torchcairn {

struct WrittenTag : MemberTag<WrittenTag, torch::jit::Module OutputArchive::*> {};
struct ReadTag : MemberTag<ReadTag, torch::jit::Module InputArchive::*> {};
template struct MemberAccess<WrittenTag, &OutputArchive::module_>;
template struct MemberAccess<ReadTag, &InputArchive::module_>;

namespace {

using c10::IValue;

// Other type names are TorchScript's, such as "List[int]": an empty list has to keep its type.
constexpr std::string_view kArchiveType = "torch.serialize.Archive";
constexpr std::string_view kUndefinedType = "Tensor";

State with_type(const State& state, std::string_view type_name) {
  State::Contents contents = state.contents();
  contents.vertex.type_name = type_name;
  return State::of(std::move(contents));
}

State nested_state(const IValue& entry, const std::string& key, size_t depth);

State sequence_state(c10::ArrayRef<IValue> elements, const std::string& key, size_t depth) {
  Value::List values;
  for (const IValue& item : elements) {
    if (std::optional<Value> plain = plain_value(item)) values.push_back(std::move(*plain));
  }
  if (values.size() == elements.size()) return Value::list(std::move(values));
  std::vector<State> items;
  for (const IValue& item : elements)
    items.push_back(nested_state(item, join_keys(key, std::to_string(items.size())), depth + 1));
  return State::list(std::move(items));
}

State nested_state(const IValue& entry, const std::string& key, size_t depth) {
  if (depth > kMaxValueDepth) with_key(UnsupportedError("it nests too deeply"), key);
  if (const std::optional<Value> plain = plain_value(entry)) return *plain;
  if (entry.isTensor()) {
    return entry.toTensor().defined() ? State(entry.toTensor())
                                      : with_type(Value(), kUndefinedType);
  }
  State::Items items;
  const auto add = [&](const std::string& name, const IValue& item) {
    items.emplace_back(name, nested_state(item, join_keys(key, name), depth + 1));
  };
  if (entry.isModule()) {
    for (const auto& [name, item] : entries_in(entry)) add(name, item);
    return archive_state(std::move(items));
  }
  const std::string type = entry.type()->annotation_str();
  if (entry.isList()) return with_type(sequence_state(entry.toListRef(), key, depth), type);
  if (entry.isTuple())
    return with_type(sequence_state(entry.toTupleRef().elements(), key, depth), type);
  if (!type.starts_with("Dict[str,") && !type.starts_with("Dict[int,")) {
    with_key(
        UnsupportedError(formatted(
            "its save() writes a {}. Write tensors, numbers, strings or containers of them", type)),
        key);
  }
  for (const auto& item : entry.toGenericDict()) {
    const IValue& name = item.key();
    add(name.isInt() ? std::to_string(name.toInt()) : name.toStringRef(), item.value());
  }
  return with_type(State::dict(std::move(items)), type);
}

IValue entry_from(const State& saved) {
  if (saved.is_tensor()) return saved.tensor();
  const std::string& type_name = saved.contents().vertex.type_name;
  if (type_name == kUndefinedType) return at::Tensor();
  if (type_name.find('[') == std::string::npos) return script_value(saved.value());
  const c10::TypePtr type = torch::jit::ScriptTypeParser().parseType(type_name);
  if (const auto dict_type = type->cast<c10::DictType>()) {
    c10::impl::GenericDict dict(dict_type->getKeyType(), dict_type->getValueType());
    const bool has_numbers = dict_type->getKeyType()->kind() == c10::TypeKind::IntType;
    for (const auto& [name, item] : saved.items())
      dict.insert(has_numbers ? IValue(parse_int(name).value()) : IValue(name), entry_from(item));
    return dict;
  }
  std::vector<IValue> items;
  for (const auto& [position, item] : saved.items()) items.push_back(entry_from(item));
  const auto list_type = type->cast<c10::ListType>();
  if (!list_type) return c10::ivalue::Tuple::create(std::move(items));
  c10::impl::GenericList list(list_type->getElementType());
  for (IValue& item : items) list.push_back(std::move(item));
  return list;
}

}  // namespace

ArchiveEntries entries_written_by(const std::function<void(OutputArchive&)>& save,
                                  const std::string& key) {
  OutputArchive archive;
  try {
    save(archive);
  } catch (const std::exception& error) {
    with_key(UnsupportedError(formatted("its save() failed: {}", first_line(error.what()))), key);
  }
  return entries_in((archive.*pointer_to(WrittenTag()))._ivalue());
}

ArchiveEntries entries_in(const IValue& nested_archive) {
  const c10::ivalue::Object& object = nested_archive.toObjectRef();
  const c10::ClassTypePtr type = object.type();
  ArchiveEntries entries;
  for (size_t slot = 0; slot < type->numAttributes(); ++slot)
    entries.emplace_back(type->getAttributeName(slot), object.getSlot(slot));
  return entries;
}

State archive_state(State::Items entries) {
  return with_type(State::dict(std::move(entries)), kArchiveType);
}

bool is_archive(const State& state) { return state.contents().vertex.type_name == kArchiveType; }

State entry_state(const IValue& entry, const std::string& key) {
  return nested_state(entry, key, 0);
}

void write_entry(OutputArchive& archive, const std::string& name, const State& saved) {
  if (is_archive(saved)) {
    OutputArchive nested(archive.compilation_unit());
    for (const auto& [inner, item] : saved.items()) write_entry(nested, inner, item);
    archive.write(name, nested);
    return;
  }
  try {
    archive.write(name, entry_from(saved));
  } catch (const std::exception& error) {
    throw MismatchError(formatted("an archive cannot hold what was saved as {}: {}", quote(name),
                                  first_line(error.what())));
  }
}

InputArchive input_from(const OutputArchive& archive) {
  InputArchive input;
  input.*pointer_to(ReadTag()) = archive.*pointer_to(WrittenTag());
  return input;
}

Accept accept_archive(std::function<void(InputArchive&)> load) {
  return [load = std::move(load)](const State& saved) -> Assignment {
    if (!is_archive(saved))
      throw MismatchError("it was not saved from an object with save() and load()");
    const auto archive = std::make_shared<OutputArchive>();
    for (const auto& [name, item] : saved.items()) write_entry(*archive, name, item);
    return [load, archive] {
      InputArchive input = input_from(*archive);
      load(input);
    };
  };
}

VertexId add_archive(Describer& describer, const ArchiveEntries& entries, const std::string& key,
                     Accept accept) {
  State::Items items;
  for (const auto& [name, entry] : entries)
    items.emplace_back(name, entry_state(entry, join_keys(key, name)));
  return describer.add_receiver(archive_state(std::move(items)), key, std::move(accept),
                                {.role = Role::kLoader});
}

void add_additions(Describer& describer, VertexId owner, const std::string& key, const State& added,
                   Accept accept) {
  const bool is_empty = added.items().empty();
  if (is_empty && !describer.is_restoring()) return;
  const VertexId vertex = describer.graph().add(
      {.kind = VertexKind::kDict,
       .type_name = std::string(kAnnexType),
       .traits = {.role = Role::kFixed, .identity = true, .optional = is_empty}});
  describer.graph().link(owner, "_archive", vertex);
  describer.graph().link(vertex, "added",
                         describer.add_receiver(added, join_keys(key, "_archive.added"),
                                                std::move(accept), {.role = Role::kLoader}));
}

State detail::archive_of(std::function<void(OutputArchive&)> save,
                         std::function<void(InputArchive&)> load) {
  const Accept accept = accept_archive(std::move(load));
  const auto describe = [save = std::move(save), accept](Describer& describer,
                                                         const std::string& key) {
    return add_archive(describer, entries_written_by(save, key), key, accept);
  };
  return State::of({.describe = describe, .accept = accept});
}

}  // namespace torchcairn
