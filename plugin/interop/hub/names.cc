#include "interop/hub/names.h"

#include <algorithm>
#include <array>
#include <regex>

#include "base/text.h"

namespace torchcairn::hub {
namespace {

// diffusers looks for an index before a single file, and transformers the other way round.
constexpr auto kUsualWeights = std::to_array<std::string_view>({
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "pytorch_model_fsdp.bin",
});

bool is_one_of(std::string_view text, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

}  // namespace

std::span<const std::string_view> usual_weights() { return kUsualWeights; }

bool is_index(std::string_view name) {
  return name.ends_with(".json") && name.find(".index.") != std::string_view::npos &&
         (name.find(".safetensors.") != std::string_view::npos ||
          name.find(".bin.") != std::string_view::npos);
}

bool is_shard(std::string_view name) {
  return name.find("-of-0") != std::string_view::npos &&
         name.find("-of-00001.") == std::string_view::npos;
}

bool is_rank_file(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '-');
  return parts.size() == 6 && parts[0] == "shard" && parts[2] == "model" &&
         name.ends_with(".safetensors");
}

bool is_weights(std::string_view name) {
  const bool has_stem =
      is_one_of(name.substr(0, name.find_first_of(".-")),
                {"model", "pytorch_model", "diffusion_pytorch_model", "adapter_model", "tf_model",
                 "flax_model", "diffusion_flax_model", "rust_model"});
  return has_stem && (is_index(name) || is_one_of(name.substr(name.rfind('.') + 1),
                                                  {"safetensors", "bin", "h5", "msgpack", "ot"}));
}

bool is_adapter(std::string_view name) { return name.starts_with("adapter_model"); }

bool is_state_stem(std::string_view stem) {
  const size_t last = stem.rfind('_');
  const bool is_numbered = last != std::string_view::npos && parse_int(stem.substr(last + 1));
  if (is_numbered) stem = stem.substr(0, last);
  return (is_numbered && stem == "model") ||
         is_one_of(stem, {"optimizer", "scheduler", "scaler", "sampler", "dl_state_dict",
                          "rng_state", "random_states", "custom_checkpoint"});
}

bool is_for_training(std::string_view name) {
  const std::string_view top = name.substr(0, name.find('/'));
  const bool is_config = name.ends_with("_config.json");  // diffusers has a folder "scheduler".
  return is_one_of(top, {"trainer_state.json", "training_args.bin", ".metadata"}) ||
         top.starts_with("extra_state_world_size_") ||
         (!is_config && is_state_stem(top.substr(0, top.find('.'))));
}

bool is_part_of_model(std::string_view name) {
  static const std::regex kKnown(
      R"((.*config.*|params|modules|model_index|.*_tokens(_map)?|normalizer|tekken|emoji|alphabet|)"
      R"(byte_maps|word_(shape|pronunciation)|speaker_embeddings_path)\.json|dict\.txt|)"
      R"(.*(tokenizer|vocab|merges|chat_template).*|(readme|licen[cs]e|notice|copying).*|)"
      R"(.*\.(model|spm|tiktoken|bpe|codes|jinja|py|md|safetensors|bin|pt|pth|onnx)|model_head\.pkl)",
      std::regex::icase);
  const std::string_view file = name.substr(name.rfind('/') + 1);
  return is_weights(file) || std::regex_match(file.begin(), file.end(), kKnown) ||
         is_one_of(name.substr(0, name.find('/')), {"language_model", "speaker_embeddings"});
}

bool is_numbered_module(std::string_view name) {
  const size_t end = name.find('_');
  return end != std::string_view::npos && parse_int(name.substr(0, end));
}

}  // namespace torchcairn::hub
