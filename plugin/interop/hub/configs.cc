#include "interop/hub/configs.h"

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

}  // namespace

std::string_view weights_stem(std::string_view config) {
  return config.find(R"("_diffusers_version")") == std::string_view::npos
             ? "model"
             : "diffusion_pytorch_model";
}

// It edits the text, since Python writes what is not JSON, such as Infinity, and all else is to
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

}  // namespace torchcairn::hub
