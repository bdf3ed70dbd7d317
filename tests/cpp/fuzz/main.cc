// libFuzzer's entry points. The build names the target.
#include <filesystem>
#include <fstream>

#include "fuzz/targets.h"
#include "torchcairn/logging.h"

namespace {
const torchcairn::fuzz::Target& target = torchcairn::fuzz::TORCHCAIRN_FUZZ_TARGET;
}

// libprotobuf is not instrumented, so it does not keep up the marks that its headers make.
extern "C" const char* __asan_default_options() { return "detect_container_overflow=0"; }

// Puts the seeds in the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* count, char*** arguments) {
  torchcairn::set_log_callback([](auto, auto&) {});
  const std::filesystem::path corpus = (*arguments)[*count - 1];
  if (!std::filesystem::is_directory(corpus)) return 0;
  int number = 0;
  for (const std::string& seed : target.seeds())
    std::ofstream(corpus / ("seed-" + std::to_string(number++)), std::ios::binary) << seed;
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  target.run({data, size});
  return 0;
}
