#include "interop/hub/configs.h"

#include <nlohmann/json.hpp>

#include <algorithm>

#include "base/text.h"

namespace torchcairn::hub {
namespace {

// The end of the JSON token at `start`: a string, a bare word or any other character.
size_t token_end(std::string_view text, size_t start) {
  if (text[start] != '"')
    return std::clamp(text.find_first_of("\"{}[],: \t\r\n", start), start + 1, text.size());
  size_t at = start + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

// The text of a field's value in the outermost object. Empty if there is none.
std::string_view top_field(std::string_view config, std::string_view name) {
  const std::string key = formatted("\"{}\"", name);
  int depth = 0;
  size_t start = 0;
  std::string_view previous;
  for (size_t at = 0; at < config.size(); at = token_end(config, at)) {
    const std::string_view token = config.substr(at, token_end(config, at) - at);
    if (token.find_first_not_of(" \t\r\n") == std::string_view::npos) continue;
    if (start > 0 && depth == 1 && (token == "," || token == "}"))
      return config.substr(start, previous.data() + previous.size() - config.data() - start);
    if (depth == 1 && token == ":" && previous == key)
      start = config.find_first_not_of(" \t\r\n", at + 1);
    depth += token == "{" || token == "[" ? 1 : 0;
    depth -= token == "}" || token == "]" ? 1 : 0;
    previous = token;
  }
  return "";
}

}  // namespace

std::string_view weights_stem(std::string_view config) {
  return config.find(R"("_diffusers_version")") == std::string_view::npos
             ? "model"
             : "diffusion_pytorch_model";
}

// Edits the text, since Python writes what is not JSON, such as Infinity, and all else is to
// stay as it is. The parts of a composite model have configurations of their own.
std::string config_with_dtype(std::string_view config, DType dtype, bool adds) {
  const std::string name = formatted("\"{}\"", dtype_name(dtype));
  std::string edited;
  std::vector<std::string_view> path;  // The keys that lead to the token.
  std::string_view previous;
  bool is_for_model = false;
  bool gives_dtype = false;
  for (size_t at = 0; at < config.size(); at = token_end(config, at)) {
    std::string_view token = config.substr(at, token_end(config, at) - at);
    if (token == "{") path.emplace_back();
    if (token == ":" && !path.empty()) path.back() = previous;
    const bool is_top = path.size() == 1;
    const std::string_view key = path.empty() ? "" : path.back();
    is_for_model |= is_top && key == R"("model_type")";
    if (previous == ":" && (key == R"("dtype")" || key == R"("torch_dtype")") &&
        (token.starts_with('"') || (adds && is_top && token == "null")) &&
        std::ranges::count(path, R"("quantization_config")") == 0) {
      token = name;
      gives_dtype |= is_top;
    }
    if (token == "}" && is_top && adds && !gives_dtype)
      edited = formatted("{},\n  \"dtype\": {}\n",
                         edited.substr(0, edited.find_last_not_of(" \t\r\n") + 1), name);
    if (token == "}" && !path.empty()) path.pop_back();
    if (token.find_first_not_of(" \t\r\n") != std::string_view::npos) previous = token;
    edited += token;
  }
  return is_for_model ? edited : std::string(config);
}

std::string config_with_class(std::string_view config, std::string_view name) {
  std::string edited(config);
  const std::string list = nlohmann::json::array({printable(name)}).dump();
  if (const std::string_view old = top_field(config, "architectures"); !old.empty())
    return edited.replace(old.data() - config.data(), old.size(), list);
  if (top_field(config, "model_type").empty()) return edited;
  return edited.insert(edited.find('{') + 1, formatted("\n  \"architectures\": {},", list));
}

std::string named_weights(std::string_view config) {
  const auto name =
      nlohmann::json::parse(top_field(config, "transformers_weights"), nullptr, false);
  return name.is_string() ? name.get<std::string>() : "";
}

std::string adapter_scaling(std::string_view config) {
  const auto fields = nlohmann::json::parse(config, nullptr, false);
  nlohmann::json scaling;
  for (const char* name : {"lora_alpha", "alpha_pattern", "use_rslora"}) {
    if (fields.contains(name) && !fields[name].empty() && fields[name] != false)
      scaling[name] = fields[name];
  }
  return scaling.is_null() ? "" : scaling.dump();
}

}  // namespace torchcairn::hub
