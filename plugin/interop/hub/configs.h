// What the configuration files of Hugging Face's libraries say about the weights beside them.
#pragma once

#include <string>
#include <string_view>

#include "torchcairn/dtype.h"

namespace torchcairn::hub {

constexpr std::string_view kConfig = "config.json";
constexpr std::string_view kAdapterConfig = "adapter_config.json";
// Marks a diffusers pipeline, which has a folder for each model.
constexpr std::string_view kPipelineIndex = "model_index.json";

// "model" or "diffusion_pytorch_model": what the library that wrote `config` calls the weights.
std::string_view weights_stem(std::string_view config);

// A transformers configuration that gives `dtype`. Anything else comes back unchanged, and so does
// one that gives no dtype at all, unless `adds`.
std::string config_with_dtype(std::string_view config, DType dtype, bool adds);

// The same configuration, for a model of this class.
std::string config_with_class(std::string_view config, std::string_view name);

// The file that a transformers configuration names as its weights. Empty if it names none.
std::string named_weights(std::string_view config);

// What in PEFT's configuration scales an adapter's product, as text.
std::string adapter_scaling(std::string_view config);

}  // namespace torchcairn::hub
