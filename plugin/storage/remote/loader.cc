// The core's side of driver.h.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <future>
#include <thread>

#include "base/text.h"
#include "storage/remote/driver.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kLibrary = "libtorchcairn_remote.so";

// The library stays loaded for good: Arrow's threads run its code.
auto* load_driver(const std::string& scheme) {
  std::string reason = "this copy of torchcairn was built without Arrow";
  // Beside libtorchcairn.so, then as seen from bin/, then on the program's own search path.
  for (const std::string_view place : {"$ORIGIN/", "$ORIGIN/../lib/", ""}) {
    if (void* library = dlopen(formatted("{}{}", place, kLibrary).c_str(), RTLD_NOW | RTLD_LOCAL)) {
      if (void* entry = dlsym(library, "torchcairn_connect")) {
        return reinterpret_cast<decltype(&torchcairn_connect)>(entry);
      }
    }
    const std::string error = dlerror();  // NOLINT(*-mt-unsafe): glibc keeps one for each thread.
    if (error.find(formatted("{}: cannot open", kLibrary)) == std::string::npos) {
      reason =
          formatted("the Arrow that torchcairn was built with is gone or has changed ({})", error);
      break;
    }
  }
  throw StorageError(
      formatted("{} needs Arrow, but {}. Run `pip install pyarrow` (or `conda install -c "
                "conda-forge libarrow`), then `pip install --no-cache-dir --no-deps "
                "--force-reinstall <torchcairn's directory or URL>`",
                quote(scheme + "://"), reason));
}

// Arrow's allocator, mimalloc, takes the thread that loads it for the main one, and crashes once
// that has ended. pyarrow may come to share this Arrow, so the loading thread stays for good.
auto* load_driver_on_lasting_thread(const std::string& scheme) {
  std::promise<decltype(&torchcairn_connect)> promise;
  auto loaded = promise.get_future();
  std::thread([scheme, promise = std::move(promise)]() mutable {
    try {
      promise.set_value(load_driver(scheme));
    } catch (...) {
      promise.set_exception(std::current_exception());
      return;
    }
    while (true) pause();
  }).detach();
  return loaded.get();
}

// A URL that fails here may hold a secret, so the errors do not repeat it.
std::string host_of(const std::string& scheme, const std::string& url) {
  const std::string rest = url.substr(scheme.size() + 3);
  std::string host = rest.substr(0, rest.find('/'));
  const size_t colon = scheme == "hdfs" ? host.find(':') : std::string::npos;
  const bool is_plain = std::ranges::all_of(host.substr(0, colon), [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  });
  if (!is_plain || (host.empty() && scheme != "hdfs") || rest.find('?') != std::string::npos ||
      (colon != std::string::npos && !parse_int(host.substr(colon + 1)))) {
    throw InvalidArgumentError(
        formatted("write the URL as {}{}, with no credentials and no '?'. Credentials and settings "
                  "come from the environment",
                  scheme, scheme == "hdfs" ? "://host:port/path" : "://bucket/path"));
  }
  return host;
}

}  // namespace

bool is_remote_scheme(std::string_view scheme) {
  return scheme == "s3" || scheme == "gs" || scheme == "hdfs";
}

std::shared_ptr<FileSystem> remote_file_system(const std::string& scheme, const std::string& url) {
  const std::string host = host_of(scheme, url);
  static auto* const connect = load_driver_on_lasting_thread(scheme);
  std::shared_ptr<FileSystem> connected;
  connect(scheme, host, connected);
  return connected;
}

}  // namespace torchcairn
