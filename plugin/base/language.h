// Advice names calls and options as the program that will read it spells them.
#pragma once

#include <string>
#include <string_view>

namespace torchcairn {

// From now on the process is one that spells as Python does. Others spell as C++ does.
void speak_python();

// The same for this thread, while it lives: TorchScript has Python's keywords in any process.
class InTorchScript {
 public:
  InTorchScript();
  ~InTorchScript();
  InTorchScript(const InTorchScript&) = delete;
  InTorchScript& operator=(const InTorchScript&) = delete;
};

std::string spelt(std::string_view in_python, std::string_view in_cpp);

// 'text', or "text".
std::string literal_text(std::string_view text);
inline std::string per_rank_text() { return spelt("PerRank", "per_rank()"); }
inline std::string restore_text(const std::string& path) {
  return spelt("torchcairn.", "torchcairn::") + "restore(" + literal_text(path) + ", state)";
}
// strict=False, or .strict = false.
std::string flag_text(std::string_view option, bool value);
// select='key', or .select = {"key"}.
std::string select_text(std::string_view key);

}  // namespace torchcairn
