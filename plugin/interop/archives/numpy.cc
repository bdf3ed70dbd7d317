#include "interop/archives/numpy.h"

#include <algorithm>
#include <filesystem>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/file_source.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

// An array without its elements.
struct NumpyLayout {
  std::string type;  // Such as "<f4".
  Shape shape{};
  bool is_fortran = false;

  bool is_text() const { return type[1] == 'S' || type[1] == 'U'; }

  // Zero unless it has numbers or strings.
  size_t item_size() const {
    if (type.size() < 3 || std::string_view("biufcSU").find(type[1]) == std::string::npos) return 0;
    const int64_t count = std::clamp<int64_t>(parse_int(type.substr(2)).value_or(0), 0, INT32_MAX);
    return count * (type[1] == 'U' ? 4 : 1);
  }

  std::optional<DType> dtype() const {
    static const std::map<char, std::string> kNames = {
        {'i', "int"}, {'u', "uint"}, {'f', "float"}, {'c', "complex"}};
    if (item_size() == 0 || is_text()) return std::nullopt;
    if (type[1] == 'b') return item_size() == 1 ? std::optional(DType::kBool) : std::nullopt;
    return dtype_named(kNames.at(type[1]) + std::to_string(8 * item_size()));
  }

  void check_fills(uint64_t bytes, const std::string& what) const {
    if (!is_storable(shape, item_size()) || volume(shape) * item_size() != bytes)
      throw CorruptionError(formatted("the shape of {} does not fit its {} bytes", what, bytes));
  }

  View view() const {
    View view{.dtype = dtype().value(), .shape = shape, .is_big_endian = type[0] == '>'};
    view.strides = dense_strides(is_fortran ? Shape(shape.rbegin(), shape.rend()) : shape);
    if (is_fortran) std::ranges::reverse(view.strides);
    return view;
  }
};

struct PickledArray {
  NumpyLayout layout;
  const Item* data;
  bool is_scalar = false;

  std::string bytes() const {
    std::string bytes = data->bytes().value_or("");
    layout.check_fills(bytes.size(), "a NumPy array");
    return bytes;
  }
};

std::string pickled_type(const Item& dtype) {
  if (!dtype.is_a("numpy.dtype")) return "";
  return formatted("{}{}", dtype.built_state().part(1).text.substr(0, 1),
                   dtype.argument(0).text.substr(0, 20));
}

std::optional<PickledArray> pickled_array(const Item& item) {
  if (item.kind != Item::Kind::kObject || !item.module.starts_with("numpy.")) return std::nullopt;
  if (item.text == "scalar")
    return PickledArray{{pickled_type(item.argument(0))}, &item.argument(1), true};
  if (item.text == "_frombuffer" && item.arguments->parts.size() == 4) {
    return PickledArray{
        {pickled_type(item.argument(1)), item.argument(2).sizes(), item.argument(3).text == "F"},
        &item.argument(0)};
  }
  if (item.text != "_reconstruct" || item.argument(0).global_name() != "numpy.ndarray")
    return std::nullopt;
  const Item& state = item.built_state();
  return PickledArray{
      {pickled_type(state.part(2)), state.part(1).sizes(), state.part(3).number != 0},
      &state.part(4)};
}

// The header of an .npy file is the text of a Python dict. This gives a value, up to `end`.
std::string_view header_field(std::string_view header, std::string_view start, char end) {
  const size_t found = header.find(start);
  if (found == std::string_view::npos) return "";
  header.remove_prefix(found + start.size());
  return header.substr(0, header.find(end));
}

NumpyLayout layout_in(std::string_view header) {
  NumpyLayout layout{.type = std::string(header_field(header, "'descr': '", '\'')),
                     .is_fortran = header_field(header, "'fortran_order': ", ',') == "True"};
  std::string sizes(header_field(header, "'shape': (", ')'));
  std::erase_if(sizes, [](char letter) { return letter == ' ' || letter == 'L'; });
  for (const std::string_view size : split(sizes, ',')) {
    if (!size.empty()) layout.shape.push_back(parse_int(size).value_or(-1));
  }
  return layout;
}

// A string is padded with zeros. Those of the type 'U' have four bytes for each character.
Value text_element(const NumpyLayout& layout, std::string_view stored) {
  if (layout.type[1] == 'S')
    return Value::bytes(std::string(stored.substr(0, stored.find_last_not_of('\0') + 1)));
  std::u32string characters;
  for (size_t i = 0; i < stored.size(); i += 4) {
    const auto character = read_fixed<uint32_t>(stored, i);
    characters += char32_t{layout.type[0] == '>' ? __builtin_bswap32(character) : character};
  }
  characters.resize(characters.find_last_not_of(U'\0') + 1);
  try {
    return std::filesystem::path(characters).string();
  } catch (const std::filesystem::filesystem_error&) {
    throw CorruptionError("it has a string that is not Unicode");
  }
}

Value nested_texts(Contents& contents, const NumpyLayout& layout, std::string_view data,
                   size_t axis = 0) {
  contents.spend(sizeof(Value));
  if (axis == layout.shape.size()) return text_element(layout, data.substr(0, layout.item_size()));
  const auto here = layout.shape.begin() + axis;
  const size_t stride =
      layout.item_size() * volume(layout.is_fortran ? Shape(layout.shape.begin(), here)
                                                    : Shape(here + 1, layout.shape.end()));
  Value::List items;
  for (int64_t i = 0; i < *here; ++i)
    items.push_back(
        nested_texts(contents, layout, data.substr(data.empty() ? 0 : i * stride), axis + 1));
  return Value::list(std::move(items));
}

VertexId add_npy(Contents& contents, Archive& archive, const std::string& name,
                 const std::string& key) {
  constexpr std::string_view kMagic = "\x93NUMPY";
  constexpr size_t kLongestHeader = 4096;
  const zip::Record& record = archive.at(name);
  const std::string start = archive.start_of(record, kLongestHeader);
  const bool is_array = start.size() >= 12 && start.starts_with(kMagic);
  const NumpyLayout layout =
      layout_in(is_array ? first_line(std::string_view(start).substr(10)) : "");
  const bool is_text = layout.item_size() > 0 && layout.is_text();
  if (is_text ? layout.shape.size() >= kMaxValueDepth : !layout.dtype()) {
    archive.check(record);  // Damage may have made it look so.
    return contents.add_stand_in("it is no array of numbers or strings that PyTorch could hold");
  }
  const uint64_t skipped = start[6] == 1 ? 10 + read_fixed<uint16_t>(start, 8)
                                         : uint64_t{12} + read_fixed<uint32_t>(start, 8);
  layout.check_fills(record.size - std::min(skipped, record.size), quote(key));
  if (skipped > record.size || (!is_text && skipped % layout.item_size() != 0))
    throw CorruptionError(formatted("the header of {} has a wrong length", quote(key)));
  if (is_text)
    return contents.graph.add_value(
        nested_texts(contents, layout, archive.read(name).substr(skipped)));
  View view = layout.view();
  view.record = record;
  view.offset = static_cast<int64_t>(skipped / layout.item_size());
  return contents.add_view(std::move(view), key);
}

}  // namespace

std::optional<VertexId> add_numpy_tensor(Contents& contents, const Item& item,
                                         const std::string& key) {
  const std::optional<PickledArray> array = pickled_array(item);
  if (!array || array->is_scalar || !array->layout.dtype()) return std::nullopt;
  std::string bytes = array->bytes();
  contents.spend_on_literal(bytes.size());
  View view = array->layout.view();
  view.literal = std::move(bytes);
  const VertexId vertex = contents.add_view(std::move(view), key);
  contents.graph.vertices[vertex].type_name = "numpy.ndarray";
  return vertex;
}

std::optional<Value> numpy_value(Contents& contents, const Item& item) {
  const std::optional<PickledArray> array = pickled_array(item);
  if (!array || array->layout.item_size() == 0 || array->layout.is_fortran) return std::nullopt;
  std::string bytes = array->bytes();
  contents.spend(bytes.size());
  return Value::list({array->layout.type, Value::list_of(array->layout.shape),
                      Value::bytes(std::move(bytes))})
      .with_type(array->is_scalar ? "numpy.scalar" : "numpy.ndarray");
}

void read_npz(Contents& contents, Archive& archive) {
  contents.producer = "numpy.savez";
  contents.graph.add({.kind = VertexKind::kDict});
  for (const zip::Record& record : archive.records()) {
    if (record.name.ends_with('/')) continue;
    const std::string& name = record.name;
    const Place place =
        contents.enter({}, name.substr(0, name.size() - (name.ends_with(".npy") ? 4 : 0)));
    contents.graph.link(kRoot, place.key, add_npy(contents, archive, name, place.key));
  }
}

}  // namespace torchcairn::archives
