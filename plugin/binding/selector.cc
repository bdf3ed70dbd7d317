// The libtorchcairn.so of the wheel. Loading it loads the binding for the process's LibTorch, which
// registers the ops. It links no LibTorch itself, so one file serves every version.
#include <dlfcn.h>
#include <libgen.h>

#include <array>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace torchcairn {
namespace {

constexpr std::string_view kMinors = TORCHCAIRN_TORCH_MINORS;

std::string loader_error() {
  return dlerror();  // NOLINT(*-mt-unsafe): glibc keeps one for each thread.
}

// "2.14". LibTorch has told its version since 2.9.
std::optional<std::string> minor_version(void* libtorch) {
  auto* const packed = reinterpret_cast<uint64_t (*)()>(dlsym(libtorch, "aoti_torch_abi_version"));
  if (packed == nullptr) return std::nullopt;
  const uint64_t version = packed();
  return std::to_string(version >> 56U) + "." + std::to_string((version >> 48U) & 0xFFU);
}

// Past any symbolic link to this file.
std::string own_directory() {
  Dl_info self{};
  std::array<char, PATH_MAX> path{};
  if (dladdr(kMinors.data(), &self) == 0 || realpath(self.dli_fname, path.data()) == nullptr) {
    return "$ORIGIN";
  }
  return dirname(path.data());  // NOLINT(*-mt-unsafe): glibc's changes only its argument.
}

// Returns why it failed, if it did. Nothing is ever unloaded, since ops cannot be taken back.
std::optional<std::string> load_binding() {
  void* const libtorch = dlopen("libtorch_cpu.so", RTLD_LAZY);
  if (libtorch == nullptr) return loader_error() + ". Load LibTorch first";

  const std::optional<std::string> minor = minor_version(libtorch);
  const std::string minors(kMinors);
  if (!minor || (", " + minors + ",").find(" " + *minor + ",") == std::string::npos) {
    return "it was built for LibTorch " + minors + ", but this is " +
           minor.value_or("older than 2.9") + ". `python -c 'import torchcairn'` gives the " +
           "command that builds it for this one; without Python, run CMake on its sources again";
  }
  const std::string binding = own_directory() + "/libtorchcairn_torch" + *minor + ".so";
  if (dlopen(binding.c_str(), RTLD_NOW) == nullptr) return loader_error();
  return std::nullopt;
}

// An exception from here would abort the process.
[[gnu::constructor]] void on_load() {
  if (const std::optional<std::string> reason = load_binding()) {
    std::fprintf(stderr, "torchcairn registered no ops: %s\n", reason->c_str());
  }
}

}  // namespace
}  // namespace torchcairn
