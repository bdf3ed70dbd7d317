#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/convert/staging.h"
#include "interop/file_source.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using Json = nlohmann::json;
using safetensors::Names;

bool is_weights_name(std::string_view name) {
  return name.ends_with(safetensors::kSuffix) || name.ends_with(safetensors::kIndexSuffix);
}

bool is_text(const Value& value) {
  return value.kind() == Value::Kind::kString && value.type().empty() && is_utf8(value.as_string());
}

class SafetensorsWriter final : public FormatWriter {
 public:
  explicit SafetensorsWriter(Conversion& conversion)
      : conversion_(conversion),
        report_(conversion.report),
        names_(conversion.state().tensors.size()) {
    name_tensors();
    take_metadata();
    conversion.leave_out_record();
  }

  void write(const Location& destination) override {
    if (destination.name().ends_with(safetensors::kSuffix)) {
      write_one_file(destination);
    } else {
      write_directory(destination);
    }
  }

 private:
  void write_one_file(const Location& file) {
    conversion_.leave_out_assets();
    Staging staging(file.parent().value_or(file), {file.name()});
    conversion_.start(tensors_);
    write_shard(staging.file(0), tensors_, Workload::plan(conversion_.io(), file.fs().traits()));
    staging.publish();
  }

  void write_directory(const Location& directory) {
    // A loader would take older weights for these, or mix the two.
    for (const FileInfo& entry : directory.list()) {
      if (is_weights_name(entry.name)) check_vacant(directory / entry.name);
    }
    const std::vector<AssetFile> assets = assets_for(directory);
    const std::vector<std::vector<TensorId>> shards = conversion_.shards(tensors_);
    std::vector<std::string> files;
    for (const AssetFile& asset : assets) files.push_back(asset.name);
    for (size_t i = 0; i < shards.size(); ++i) files.push_back(shard_name(i, shards.size()));
    if (shards.size() > 1) files.push_back(formatted("model{}", safetensors::kIndexSuffix));

    Staging staging(directory, files);
    conversion_.start(tensors_);
    for (size_t i = 0; i < assets.size(); ++i)
      write_file(staging.file(i), conversion_.source().read_asset(assets[i]));
    const Workload workload = Workload::plan(conversion_.io(), directory.fs().traits());
    parallel_for(shards.size(), workload.threads, [&](size_t i, size_t) {
      write_shard(staging.file(assets.size() + i), shards[i], workload);
    });
    if (shards.size() > 1) write_file(staging.file(files.size() - 1), index_text(shards));
    staging.publish();
  }

  static std::string shard_name(size_t index, size_t count) {
    return formatted("model{}{}", count == 1 ? "" : shard_suffix(index + 1, count),
                     safetensors::kSuffix);
  }

  // Of tied tensors the first name is kept, which is the embedding's, as transformers expects.
  void name_tensors() {
    const std::vector<std::string> selected = Selection(conversion_.options().select).prefixes();
    const auto is_selected_itself = [&](const auto& leaf) { return leaf.key == selected[0]; };
    const bool drops_prefix =
        selected.size() == 1 && std::ranges::none_of(conversion_.leaves(), is_selected_itself);
    for (const auto& [key, node] : conversion_.leaves()) {
      const std::string name(drops_prefix ? relative_key(key, selected[0]) : key);
      if (std::string reason = obstacle(name, *node); !reason.empty()) {
        report_.left_out[key] = std::move(reason);
      } else if (std::optional<std::string>& known = names_[node->tensor]) {
        report_.tied[name] = *known;
        ties_[*known][name] = *known;
      } else {
        known = name;
        tensors_.push_back(node->tensor);
      }
    }
  }

  // Why the leaf cannot be written, or empty if it can.
  std::string obstacle(const std::string& name, const Node& node) const {
    if (node.kind != NodeKind::kTensor) return "safetensors holds only tensors";
    const TensorSpec& spec = conversion_.spec(node.tensor);
    if (safetensors::type_of(spec.dtype).empty() ||
        (spec.dtype == DType::kFloat4E2M1FNx2 && spec.shape.empty())) {
      return formatted("safetensors has no {}", spec.to_string());
    }
    return name != "__metadata__" && is_utf8(name) ? "" : "safetensors does not allow the name";
  }

  void take_metadata() {
    const Value& metadata = conversion_.source().summary().metadata;
    constexpr const char* kReason = "safetensors metadata maps text to text";
    if (!metadata.is_dict()) {
      if (!metadata.is_none()) report_.left_out["[metadata]"] = kReason;
      return;
    }
    const Value::List& flat = metadata.as_list();
    for (size_t i = 0; i + 1 < flat.size(); i += 2) {
      const std::string name = is_text(flat[i]) ? flat[i].as_string() : flat[i].to_string();
      if (name == safetensors::kTiesEntry || (name == "format" && flat[i + 1] != Value("pt"))) {
        report_.left_out[formatted("[metadata {}]", name)] = "the name is reserved";
      } else if (is_text(flat[i]) && is_text(flat[i + 1])) {
        metadata_[name] = flat[i + 1].as_string();
      } else {
        report_.left_out[formatted("[metadata {}]", name)] = kReason;
      }
    }
  }

  std::vector<AssetFile> assets_for(const Location& directory) {
    std::vector<AssetFile> assets = conversion_.source().assets();
    std::erase_if(assets, [&](const AssetFile& asset) {
      const bool is_weights =
          asset.name.find('/') == std::string::npos && is_weights_name(asset.name);
      if (!is_weights && !(directory / asset.name).stat()) return false;
      report_.left_out[formatted("[asset {}]", asset.name)] =
          is_weights ? "it would be taken for the weights" : "the destination has its own";
      return true;
    });
    return assets;
  }

  std::string header_for(const std::vector<TensorId>& tensors) const {
    Json header = {{"__metadata__", metadata_}};
    Names ties;
    uint64_t offset = 0;
    for (const TensorId tensor : tensors) {
      const TensorSpec& spec = conversion_.spec(tensor);
      Shape shape = spec.shape;
      if (spec.dtype == DType::kFloat4E2M1FNx2) shape.back() *= 2;
      header[*names_[tensor]] = {{"dtype", safetensors::type_of(spec.dtype)},
                                 {"shape", shape},
                                 {"data_offsets", {offset, offset + spec.stored_bytes()}}};
      offset += spec.stored_bytes();
      if (const auto tied = ties_.find(*names_[tensor]); tied != ties_.end())
        ties.insert(tied->second.begin(), tied->second.end());
    }
    if (!ties.empty())
      header["__metadata__"][std::string(safetensors::kTiesEntry)] = Json(ties).dump();

    std::string text = header.dump();
    text.resize(aligned_size(sizeof offset + text.size()) - sizeof offset, ' ');
    if (text.size() > kMaxHeaderBytes)
      throw UnsupportedError(
          "one safetensors file cannot list so many tensors. Use smaller shards");
    std::string field;
    append_fixed<uint64_t>(field, text.size());
    return field + text;
  }

  void write_shard(const Location& file, std::vector<TensorId> tensors,
                   const Workload& workload) const {
    // safetensors forbids gaps, so the widest dtypes go first to keep every tensor aligned.
    std::ranges::stable_sort(tensors, std::greater(), [&](TensorId tensor) {
      return element_size(conversion_.spec(tensor).dtype);
    });
    const std::string header = header_for(tensors);
    stream_to(file, workload, [&](SliceStream& stream) {
      stream.add(bytes_of(header));
      for (const TensorId tensor : tensors) conversion_.write(tensor, stream);
    });
  }

  std::string index_text(const std::vector<std::vector<TensorId>>& shards) const {
    Json index = {{"metadata", {{"total_size", report_.tensor_bytes}}}};
    for (size_t i = 0; i < shards.size(); ++i) {
      for (const TensorId tensor : shards[i])
        index["weight_map"][*names_[tensor]] = shard_name(i, shards.size());
    }
    return index.dump(2) + "\n";
  }

  Conversion& conversion_;
  ConvertReport& report_;
  std::vector<TensorId> tensors_;                  // Those to write, in order.
  std::vector<std::optional<std::string>> names_;  // By tensor id.
  std::map<std::string, Names> ties_;              // By the name that is kept.
  Names metadata_ = {{"format", "pt"}};
};

}  // namespace

std::unique_ptr<FormatWriter> safetensors_writer(Conversion& conversion) {
  return std::make_unique<SafetensorsWriter>(conversion);
}

}  // namespace torchcairn
