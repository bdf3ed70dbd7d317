#include <algorithm>
#include <array>
#include <set>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "format/names.h"
#include "interop/file_source.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using safetensors::Names;

// Configurations and tokenizers.
constexpr auto kAssetSuffixes =
    std::to_array<std::string_view>({".json", ".txt", ".model", ".jinja", ".tiktoken", ".md"});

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
    if (file.name().ends_with(safetensors::kIndexSuffix)) {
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
    homes_ = naming_damage(index, [&] { return safetensors::decode_index(text); });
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
      const uint64_t start = sizeof(uint64_t) + text.size();
      safetensors::Header header = safetensors::decode_header(text, size_of(file) - start);
      for (safetensors::Entry& tensor : header.entries) {
        const auto home = homes_.find(tensor.name);
        if (home == homes_.end() || home->second == name_in_index)
          add_entry(std::move(tensor), file, start);
      }
      header.metadata.erase("format");  // It only says which library is to read the file.
      metadata_.merge(header.metadata);
      ties_.merge(header.ties);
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

  void add_entry(safetensors::Entry tensor, uint32_t file, uint64_t start) {
    const std::optional<DType> dtype = safetensors::dtype_of(tensor.type);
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

  std::optional<Location> directory_;
  Names homes_;  // The index: each tensor's shard.
  Names ties_;
  Names metadata_;
  std::map<std::string, NodeId> nodes_;
};

}  // namespace

std::shared_ptr<Source> open_safetensors(const Location& file,
                                         const std::optional<Location>& directory) {
  return std::make_shared<SafetensorsSource>(file, directory);
}

}  // namespace torchcairn
