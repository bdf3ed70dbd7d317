#include "interop/hub/configs.h"

#include <nlohmann/json.hpp>

#include "base/limits.h"

namespace torchcairn::hub {
namespace {

using OrderedJson = nlohmann::ordered_json;

// Not an object if it is not valid.
OrderedJson parse_config(std::string_view text) {
  const auto is_shallow = [](int depth, OrderedJson::parse_event_t, const OrderedJson&) {
    return std::cmp_less(depth, kMaxValueDepth);
  };
  return OrderedJson::parse(text, is_shallow, /*allow_exceptions=*/false);
}

// The parts of a composite model have configurations of their own.
void replace_dtypes(OrderedJson& config, std::string_view dtype) {
  for (const auto& item : config.items()) {
    OrderedJson& value = item.value();
    if (value.is_object() && item.key() != "quantization_config") replace_dtypes(value, dtype);
    if (value.is_string() && (item.key() == "dtype" || item.key() == "torch_dtype")) value = dtype;
  }
}

}  // namespace

std::string_view weights_stem(std::string_view config) {
  return config.find(R"("_diffusers_version")") == std::string_view::npos
             ? "model"
             : "diffusion_pytorch_model";
}

std::string config_with_dtype(std::string config, DType dtype, bool adds) {
  const OrderedJson before = parse_config(config);
  if (!before.is_object() || !before.contains("model_type")) return config;
  OrderedJson after = before;
  replace_dtypes(after, dtype_name(dtype));
  const auto gives = [&](const char* name) { return after.value(name, OrderedJson()).is_string(); };
  if (adds && !gives("dtype") && !gives("torch_dtype")) after["dtype"] = dtype_name(dtype);
  return after == before ? config : after.dump(2) + "\n";
}

}  // namespace torchcairn::hub
