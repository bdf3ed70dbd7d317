#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>

#include "base/language.h"
#include "base/parallel.h"
#include "base/text.h"
#include "interop/convert/staging.h"
#include "interop/file_source.h"
#include "interop/hub/configs.h"
#include "interop/hub/names.h"
#include "interop/safetensors/named_tensors.h"
#include "interop/safetensors/safetensors.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using safetensors::NamedTensors;

bool is_text(const Value& value) {
  return value.kind() == Value::Kind::kString && value.type().empty() && is_utf8(value.as_string());
}

class SafetensorsWriter final : public FormatWriter {
 public:
  explicit SafetensorsWriter(Conversion& conversion)
      : conversion_(conversion), report_(conversion.report) {
    take_metadata();
    conversion.leave_out_record();
  }

  void write(const Location& destination) override {
    workload_ = Workload::plan_converting(conversion_.io(), destination.fs().traits());
    const bool is_one_file = destination.name().ends_with(safetensors::kSuffix);
    if (is_one_file) {
      conversion_.leave_out_assets();
    } else {
      place_assets();
    }
    name_tensors();
    if (is_one_file) {
      add_shard(destination, destination.name(), models_.at(""), models_.at("").tensors());
    } else {
      plan_directory(destination);
    }
    write_files(is_one_file ? destination.directory() : destination);
  }

 private:
  struct File {
    std::string name;
    std::function<void(const Location&)> write;
    Audience audience{};  // Of its original.
  };

  // One model out of a pipeline takes the files of its folder along, and no others.
  void place_assets() {
    const std::string folder = conversion_.dropped_key() + "/";
    const std::vector<AssetFile>& all = conversion_.assets();
    const bool has_folder =
        std::ranges::count(all, folder + std::string(hub::kConfig), &AssetFile::name) > 0;
    for (const AssetFile& asset : all) {
      if (has_folder && !asset.name.starts_with(folder)) {
        leave_out(asset, "it belongs to another part");
      } else {
        assets_[asset.name.substr(has_folder ? folder.size() : 0)] = asset;
      }
    }
  }

  void leave_out(const AssetFile& asset, const char* reason) {
    report_.left_out[formatted("[asset {}]", asset.name)] = reason;
  }

  const AssetFile* asset_at(std::string_view folder, std::string_view name) const {
    const auto found = assets_.find(std::string(folder).append(name));
    return found == assets_.end() ? nullptr : &found->second;
  }

  bool is_adapter(std::string_view folder) const {
    return asset_at(folder, hub::kConfig) == nullptr &&
           asset_at(folder, hub::kAdapterConfig) != nullptr;
  }

  bool is_taken_for_weights(const std::string& folder, std::string_view name) const {
    return models_.contains(folder) && hub::is_weights(name) &&
           (is_adapter(folder) || !hub::is_adapter(name));
  }

  void name_tensors() {
    const bool is_pipeline = asset_at("", hub::kPipelineIndex) != nullptr;
    for (const Conversion::Leaf& leaf : conversion_.leaves()) {
      std::string name(relative_key(leaf.key, conversion_.lone_key().value_or("")));
      std::string folder = name.substr(0, name.find('.')) + "/";
      if (!is_pipeline || asset_at(folder, hub::kConfig) == nullptr) folder.clear();
      name.erase(0, folder.size());
      models_.try_emplace(folder, conversion_, metadata_).first->second.add(leaf, name);
    }
    if (models_.empty()) models_.try_emplace("", conversion_, metadata_);
  }

  // The files that readers look for come last.
  void plan_directory(const Location& directory) {
    for (const auto& [name, asset] : assets_) {
      const std::string folder = name.substr(0, name.rfind('/') + 1);
      if (is_taken_for_weights(folder, name.substr(folder.size()))) {
        leave_out(asset, "it would be taken for the weights");
      } else if ((directory / name).stat()) {
        leave_out(asset, "the destination has its own");
      } else {
        check_file_size(directory / name, asset.size, "Convert to a local directory");
        add_asset(folder, name, asset);
      }
    }
    for (const auto& [folder, model] : models_) {
      // A loader would take older weights for these, or mix the two.
      const Location home =
          folder.empty() ? directory : directory / folder.substr(0, folder.size() - 1);
      for (const FileInfo& entry : home.list()) {
        if (entry.name.ends_with(safetensors::kSuffix) ||
            entry.name.ends_with(safetensors::kIndexSuffix))
          check_vacant(home / entry.name);
      }
      add_model(directory, folder, model);
    }
  }

  void add_asset(const std::string& folder, const std::string& name, const AssetFile& asset) {
    const auto model = models_.find(folder);
    Source& source = conversion_.source();
    const Audience audience = audience_of(source.asset_file(asset));
    if (model != models_.end() && &asset == asset_at(folder, hub::kConfig)) {
      add_text(name, config_for(model->second, source.read_asset(asset)), audience);
      return;
    }
    side_files_.push_back({name,
                           [&source, &asset](const Location& file) {
                             const auto out = file.fs().write(file.path(), WriteMode::kCreate);
                             source.stream_asset(asset, [&](std::string_view part) {
                               out->append(std::array{bytes_of(part)});
                             });
                             out->finish();
                           },
                           audience});
  }

  std::string config_for(const NamedTensors& model, std::string config) const {
    if (conversion_.options().for_inference && config.find(R"("model_type")") != std::string::npos)
      check_is_configured_model(model);
    if (const std::optional<DType> dtype = model.common_dtype(); dtype && element_size(*dtype) > 1)
      config = hub::config_with_dtype(config, *dtype, conversion_.options().dtype.has_value());
    const std::string& name = conversion_.model_class();
    return name.empty() ? config : hub::config_with_class(config, name);
  }

  // from_pretrained() would load such a directory, and leave what it does not find at random.
  void check_is_configured_model(const NamedTensors& model) const {
    if (const std::string& inner = conversion_.inner_model(); !inner.empty()) {
      throw InvalidArgumentError(formatted(
          "the weights hold more than the transformers model that config.json describes. Export "
          "that with {}, or all of them to one .safetensors file",
          select_text(inner)));
    }
    for (const TensorId tensor : model.tensors()) {
      if (model.name(tensor).find(".base_layer.") == std::string::npos) continue;
      throw InvalidArgumentError(formatted(
          "{} lies under an adapter, where from_pretrained() would not find it. Save the model "
          "after merging the adapter, or save peft.get_peft_model_state_dict(model) to export that",
          quote(model.name(tensor))));
    }
  }

  void add_text(std::string name, std::string text, const Audience& audience = {}) {
    (hub::is_index(name) ? indexes_ : side_files_)
        .push_back({std::move(name),
                    [text = std::move(text)](const Location& file) { write_file(file, text); },
                    audience});
  }

  void add_model(const Location& directory, const std::string& folder, const NamedTensors& model) {
    const AssetFile* config = asset_at(folder, hub::kConfig);
    if (is_adapter(folder)) check_adapter_names(model);
    const std::string stem = formatted(
        "{}{}", folder,
        is_adapter(folder)
            ? "adapter_model"
            : hub::weights_stem(config == nullptr ? "" : conversion_.source().read_asset(*config)));
    // PEFT knows no shards.
    const auto shards = is_adapter(folder) ? std::vector<std::vector<TensorId>>{model.tensors()}
                                           : conversion_.shards(model.tensors());
    nlohmann::json weight_map;
    uint64_t size = 0;
    for (size_t i = 0; i < shards.size(); ++i) {
      const std::string name =
          formatted("{}{}{}", stem, shards.size() == 1 ? "" : shard_suffix(i + 1, shards.size()),
                    safetensors::kSuffix);
      add_shard(directory / name, name, model, shards[i]);
      for (const TensorId tensor : shards[i]) {
        weight_map[model.name(tensor)] = name.substr(folder.size());
        size += conversion_.spec(tensor).stored_bytes();
      }
    }
    if (shards.size() == 1) return;
    const nlohmann::json index = {{"metadata", {{"total_size", size}}}, {"weight_map", weight_map}};
    add_text(formatted("{}{}", stem, safetensors::kIndexSuffix), index.dump(2) + "\n");
  }

  // PEFT would load such a file with a warning, and leave the adapter as it was initialised.
  static void check_adapter_names(const NamedTensors& model) {
    for (const TensorId tensor : model.tensors()) {
      if (model.name(tensor).find(".default.") == std::string::npos) continue;
      throw InvalidArgumentError(
          formatted("PEFT's files leave out the adapter's name, but {} has it. Save "
                    "peft.get_peft_model_state_dict(model) to export an adapter",
                    quote(model.name(tensor))));
    }
  }

  void add_shard(const Location& place, std::string name, const NamedTensors& model,
                 const std::vector<TensorId>& tensors) {
    conversion_.check_room(place, tensors);
    tensors_.insert(tensors_.end(), tensors.begin(), tensors.end());
    shards_.push_back({std::move(name), [this, &model, tensors](const Location& file) {
                         model.write(file, tensors, workload_);
                       }});
  }

  void write_files(const Location& directory) {
    std::vector<std::string> names;
    for (const auto* files : {&side_files_, &shards_, &indexes_}) {
      for (const File& file : *files) names.push_back(file.name);
    }
    Staging staging(directory, names);
    conversion_.start(tensors_);
    size_t first = 0;
    for (const auto* files : {&side_files_, &shards_, &indexes_}) {
      // The source serves one thread at a time, and only its tensors are behind a lock.
      parallel_for(files->size(), files == &shards_ ? workload_.threads : 1, [&](size_t i, size_t) {
        const File& file = (*files)[i];
        file.write(limited_to(staging.file(first + i), file.audience));
      });
      first += files->size();
    }
    staging.publish();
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

  Conversion& conversion_;
  ConvertReport& report_;
  Workload workload_{};
  safetensors::Names metadata_ = {{"format", "pt"}};
  std::map<std::string, AssetFile> assets_;     // By their names in the destination.
  std::map<std::string, NamedTensors> models_;  // By folder: "", or such as "unet/".
  std::vector<TensorId> tensors_;
  std::vector<File> side_files_;
  std::vector<File> shards_;
  std::vector<File> indexes_;
};

}  // namespace

std::unique_ptr<FormatWriter> safetensors_writer(Conversion& conversion) {
  return std::make_unique<SafetensorsWriter>(conversion);
}

}  // namespace torchcairn
