#include "interop/safetensors/header.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"
#include "format/safetensors_header.h"
#include "interop/file_source.h"
#include "torchcairn/errors.h"

namespace torchcairn::safetensors {
namespace {

using Json = nlohmann::json;

// A repeated name is an error, since parsers disagree on which one counts.
Json parse_object(std::string_view text) {
  struct Checker : nlohmann::json_sax<Json> {
    std::string_view text;
    std::vector<std::set<std::string>> open;
    size_t items = 0;
    size_t open_names = 0;

    bool count_item() {
      if (++items > kMaxFields)
        throw CorruptionError(formatted("it has more than {} items", kMaxFields));
      return true;
    }

    bool start_object(size_t /*size*/) override {
      if (open.size() == kMaxValueDepth) throw CorruptionError("it nests too deeply");
      open.emplace_back();
      return count_item();
    }
    bool key(std::string& name) override {
      if (!open.back().insert(name).second) throw CorruptionError(quote(name) + " appears twice");
      if (++open_names > kMaxVertices)
        throw CorruptionError(formatted("it has more than {} names", kMaxVertices));
      return true;
    }
    bool end_object() override {
      open_names -= open.back().size();
      open.pop_back();
      return true;
    }
    bool start_array(size_t size) override { return start_object(size); }
    bool end_array() override { return end_object(); }
    bool parse_error(size_t position, const std::string& token,
                     const Json::exception& /*error*/) override {
      const auto line = 1 + std::ranges::count(text.substr(0, position - 1), '\n');
      throw CorruptionError(
          formatted("it is not valid JSON in UTF-8 on line {}, at {}", line,
                    quote(token.substr(token.size() - std::min<size_t>(token.size(), 20)))));
    }
    bool null() override { return count_item(); }
    bool boolean(bool /*value*/) override { return count_item(); }
    bool number_integer(int64_t /*value*/) override { return count_item(); }
    bool number_unsigned(uint64_t /*value*/) override { return count_item(); }
    bool number_float(double /*value*/, const std::string& /*text*/) override {
      return count_item();
    }
    bool string(std::string& /*value*/) override { return count_item(); }
    bool binary(Json::binary_t& /*value*/) override { return count_item(); }
  } checker;
  if (text.empty()) throw CorruptionError("it is empty");
  checker.text = text;
  Json::sax_parse(text, &checker);
  Json json = Json::parse(text);
  if (!json.is_object()) throw CorruptionError("it is not a JSON object");
  return json;
}

// Null if there is none.
const Json& member(const Json& object, const char* name) {
  static const Json nothing;
  const auto found = object.find(name);
  return found == object.end() ? nothing : *found;
}

Names to_names(const Json& object, std::string_view what) {
  const auto is_string = [](const Json& item) { return item.is_string(); };
  if (!object.is_object() || !std::all_of(object.begin(), object.end(), is_string))
    throw CorruptionError(formatted("its {} is not an object of strings", what));
  return object.get<Names>();
}

std::optional<Shape> to_sizes(const Json& array) {
  if (!array.is_array()) return std::nullopt;
  Shape sizes;
  for (const Json& item : array) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > INT64_MAX) return std::nullopt;
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

Entry to_entry(const std::string& name, const Json& entry) {
  const Json& type = member(entry, "dtype");
  const std::optional<Shape> shape = to_sizes(member(entry, "shape"));
  const Shape range = to_sizes(member(entry, "data_offsets")).value_or(Shape());
  if (!type.is_string() || !shape || range.size() != 2 || range[0] > range[1])
    throw CorruptionError(quote(name) + " lacks a valid dtype, shape or data_offsets");
  return {name, type.get<std::string>(), *shape, static_cast<uint64_t>(range[0]),
          static_cast<uint64_t>(range[1])};
}

// In the order of their data, which must fill the rest of the file.
std::vector<Entry> entries_of(const Json& header, uint64_t data_size) {
  std::vector<Entry> tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors.push_back(to_entry(item.key(), item.value()));
  }
  std::ranges::stable_sort(tensors, {},
                           [](const Entry& tensor) { return std::pair(tensor.begin, tensor.end); });
  uint64_t end = 0;
  for (const Entry& tensor : tensors) {
    if (tensor.begin != end)
      throw CorruptionError(quote(tensor.name) + " does not start where the tensor before it ends");
    if (tensor.end > data_size) throw CorruptionError("it is cut short in " + quote(tensor.name));
    end = tensor.end;
  }
  if (end != data_size)
    throw CorruptionError(formatted("{} bytes belong to no tensor", data_size - end));
  return tensors;
}

void note_origins(const Json& slices, std::vector<Entry>& entries) {
  for (Entry& entry : entries) {
    entry.origin = to_sizes(member(member(slices, entry.name.c_str()), "saved_offsets"));
    if (!entry.origin || entry.origin->size() != entry.shape.size())
      throw CorruptionError(
          formatted("it does not say which slice of {} it has", quote(entry.name)));
  }
}

}  // namespace

Header decode_header(std::string_view text, uint64_t data_size) {
  const Json json = parse_object(text);
  Header header{entries_of(json, data_size)};
  if (const Json& metadata = member(json, "__metadata__"); !metadata.is_null())
    header.metadata = to_names(metadata, "__metadata__");
  if (const auto ties = header.metadata.extract(std::string(kTiesEntry)))
    header.ties = to_names(parse_object(ties.mapped()), kTiesEntry);
  if (const auto slices = header.metadata.extract("DCP_SHARDING_INFO")) {
    note_origins(parse_object(slices.mapped()), header.entries);
    header.metadata.erase("DCP_VERSION");
  }
  return header;
}

Names read_index(const Location& index) {
  const std::string text = read_description(index);
  return naming_damage(
      index, [&] { return to_names(member(parse_object(text), "weight_map"), "weight_map"); });
}

std::optional<DType> dtype_of(std::string_view type) {
  for (int number = 1; const std::optional<DType> dtype = dtype_numbered(number); ++number) {
    if (!type.empty() && safetensors_dtype(*dtype) == type) return dtype;
  }
  return std::nullopt;
}

}  // namespace torchcairn::safetensors
