#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <set>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "format/names.h"
#include "format/safetensors_header.h"
#include "interop/foreign_source.h"
#include "interop/safetensors.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Json = nlohmann::json;
using Names = std::map<std::string, std::string>;

// Configurations and tokenizers.
constexpr auto kAssetSuffixes =
    std::to_array<std::string_view>({".json", ".txt", ".model", ".jinja", ".tiktoken", ".md"});

struct Stored {
  std::string name;
  std::string type;
  Shape shape;
  uint64_t begin;
  uint64_t end;
};

std::optional<DType> dtype_called(std::string_view name) {
  for (int number = 1; const std::optional<DType> dtype = dtype_numbered(number); ++number) {
    if (!name.empty() && safetensors_name(*dtype) == name) return dtype;
  }
  return std::nullopt;
}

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
      if (++open_names > kMaxNodes)
        throw CorruptionError(formatted("it has more than {} names", kMaxNodes));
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

Stored to_stored(const std::string& name, const Json& entry) {
  const Json& type = member(entry, "dtype");
  const std::optional<Shape> shape = to_sizes(member(entry, "shape"));
  const Shape range = to_sizes(member(entry, "data_offsets")).value_or(Shape());
  if (!type.is_string() || !shape || range.size() != 2 || range[0] > range[1])
    throw CorruptionError(quote(name) + " lacks a valid dtype, shape or data_offsets");
  return {name, type.get<std::string>(), *shape, static_cast<uint64_t>(range[0]),
          static_cast<uint64_t>(range[1])};
}

// In the order of their data, which must fill the rest of the file.
std::vector<Stored> stored_tensors(const Json& header, uint64_t data_size) {
  std::vector<Stored> tensors;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") tensors.push_back(to_stored(item.key(), item.value()));
  }
  std::ranges::stable_sort(
      tensors, {}, [](const Stored& tensor) { return std::pair(tensor.begin, tensor.end); });
  uint64_t end = 0;
  for (const Stored& tensor : tensors) {
    if (tensor.begin != end)
      throw CorruptionError(quote(tensor.name) + " does not start where the tensor before it ends");
    if (tensor.end > data_size) throw CorruptionError("it is cut short in " + quote(tensor.name));
    end = tensor.end;
  }
  if (end != data_size)
    throw CorruptionError(formatted("{} bytes belong to no tensor", data_size - end));
  return tensors;
}

auto naming_damage(const Location& file, const auto& work) {
  try {
    return work();
  } catch (const CorruptionError& error) {
    throw CorruptionError(formatted("{} is damaged: {}", file.quoted(), error.message()));
  }
}

class SafetensorsSource final : public FileSource {
 public:
  SafetensorsSource(const Location& file, const std::optional<Location>& directory)
      : FileSource(directory.value_or(file)), directory_(directory) {
    graph_.add({.kind = NodeKind::kDict, .type_name = std::string(kFlatType)});
    if (file.name().ends_with(kSafetensorsIndexSuffix)) {
      add_shards(file);
    } else {
      add_shard(file);
    }
    for (const auto& [name, twin] : ties_) {
      if (nodes_.contains(twin) && !nodes_.contains(name)) graph_.link(kRoot, name, nodes_[twin]);
    }
    if (!metadata_.empty()) summary_.metadata = Value::dict({metadata_.begin(), metadata_.end()});
    finish_opening("safetensors");
  }

  std::vector<AssetFile> assets() override {
    std::vector<AssetFile> found;
    for (const FileInfo& entry : directory_ ? directory_->list() : std::vector<FileInfo>()) {
      const auto ends_name = [&](std::string_view suffix) { return entry.name.ends_with(suffix); };
      if (!entry.is_directory && !entry.name.starts_with('.') && !ends_name(".index.json") &&
          std::ranges::any_of(kAssetSuffixes, ends_name)) {
        found.push_back({entry.name, entry.size, {}});
      }
    }
    std::ranges::sort(found, {}, &AssetFile::name);
    return found;
  }

  std::string read_asset(const AssetFile& asset) override {
    return read_description(*directory_ / asset.name);
  }

 private:
  void add_shards(const Location& index) {
    const std::string text = read_description(index);
    homes_ = naming_damage(
        index, [&] { return to_names(member(parse_object(text), "weight_map"), "weight_map"); });
    std::set<std::string> shards;
    for (const auto& [name, shard] : homes_) shards.insert(shard);
    for (const std::string& shard : shards) {
      if (!is_relative_name(shard)) {
        throw CorruptionError(
            formatted("{} names {}, which is outside its directory", index.quoted(), quote(shard)));
      }
      add_shard(index.parent().value_or(index) / shard, shard);
    }
    for (const auto& [name, shard] : homes_) {
      if (nodes_.contains(name) || unreadable_.contains(name)) continue;
      throw CorruptionError(
          formatted("{} puts {} in {}, which lacks it", index.quoted(), quote(name), quote(shard)));
    }
  }

  void add_shard(const Location& location, const std::string& name_in_index = "") {
    const uint32_t file = add_file(location);
    naming_damage(location, [&] {
      const std::string text = read_header(file);
      const Json header = parse_object(text);
      const uint64_t start = sizeof(uint64_t) + text.size();
      for (Stored& tensor : stored_tensors(header, size_of(file) - start)) {
        const auto home = homes_.find(tensor.name);
        if (home == homes_.end() || home->second == name_in_index)
          add_stored(std::move(tensor), file, start);
      }
      if (const Json& metadata = member(header, "__metadata__"); !metadata.is_null())
        add_metadata(to_names(metadata, "__metadata__"));
    });
  }

  std::string read_header(uint32_t file) {
    const std::shared_ptr<const OpenFile> opened = open(file);
    const std::string field = read_range(*opened->file, 0, sizeof(uint64_t));
    const uint64_t size = field.size() < sizeof size ? 1 : read_fixed<uint64_t>(field, 0);
    if (size > kMaxHeaderBytes) throw CorruptionError("it has no safetensors header");
    std::string text = read_range(*opened->file, sizeof size, size);
    if (text.size() < size) throw CorruptionError("it is cut short in its header");
    return text;
  }

  void add_stored(Stored tensor, uint32_t file, uint64_t start) {
    const std::optional<DType> dtype = dtype_called(tensor.type);
    Shape& shape = tensor.shape;
    const bool is_packed = dtype == DType::kFloat4E2M1FNx2;
    if (!dtype || (is_packed && (shape.empty() || shape.back() % 2 != 0))) {
      unreadable_[tensor.name] = "PyTorch has no dtype for its " + quote(tensor.type);
      return;
    }
    if (is_packed) shape.back() /= 2;
    if (!is_storable(shape, element_size(*dtype)) ||
        volume(shape) * element_size(*dtype) != tensor.end - tensor.begin) {
      throw CorruptionError(formatted("the shape of {} does not fit its {} bytes",
                                      quote(tensor.name), tensor.end - tensor.begin));
    }
    const Piece piece{.box = whole(shape), .file = file, .offset = start + tensor.begin};
    const NodeId node = graph_.add_tensor_node(add_tensor(*dtype, std::move(shape), {piece}));
    if (!nodes_.emplace(tensor.name, node).second)
      throw CorruptionError(quote(tensor.name) + " is in another shard too");
    graph_.link(kRoot, std::move(tensor.name), node);
  }

  void add_metadata(Names metadata) {
    if (const auto ties = metadata.extract(std::string(kTiesEntry)))
      ties_.merge(to_names(parse_object(ties.mapped()), kTiesEntry));
    // It only says which library is to read the file.
    metadata.erase("format");
    metadata_.merge(metadata);
  }

  std::optional<Location> directory_;
  Names homes_;  // The index: each tensor's shard.
  Names ties_;
  Names metadata_;
  std::map<std::string, NodeId> nodes_;
};

}  // namespace

std::string_view safetensors_name(DType dtype) {
  switch (dtype) {
      // clang-format off
    case DType::kComplex64:      return "C64";
    case DType::kFloat8E4M3FNUZ: return "F8_E4M3FNUZ";
    case DType::kFloat8E5M2FNUZ: return "F8_E5M2FNUZ";
    case DType::kFloat8E8M0FNU:  return "F8_E8M0";
    case DType::kFloat4E2M1FNx2: return "F4";
    default:                     return safetensors_dtype(dtype);
      // clang-format on
  }
}

std::shared_ptr<Source> open_safetensors(const Location& file,
                                         const std::optional<Location>& directory) {
  return std::make_shared<SafetensorsSource>(file, directory);
}

}  // namespace torchcairn
