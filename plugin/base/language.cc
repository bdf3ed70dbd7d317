#include "base/language.h"

#include <atomic>

#include "base/text.h"

namespace torchcairn {
namespace {

std::atomic<bool> is_python_process = false;
thread_local int script_calls = 0;

}  // namespace

void speak_python() { is_python_process = true; }

InTorchScript::InTorchScript() { ++script_calls; }
InTorchScript::~InTorchScript() { --script_calls; }

std::string spelt(std::string_view in_python, std::string_view in_cpp) {
  return std::string(is_python_process || script_calls > 0 ? in_python : in_cpp);
}

std::string flag_text(std::string_view option, bool value) {
  return spelt(formatted("{}={}", option, value ? "True" : "False"),
               formatted(".{} = {}", option, value));
}

std::string select_text(std::string_view key) {
  return spelt("select=" + literal_text(key), ".select = {" + literal_text(key) + "}");
}

std::string literal_text(std::string_view text) {
  return spelt(quote(text), '"' + printable(text) + '"');
}

}  // namespace torchcairn
