// The core's side of driver.h.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <future>
#include <thread>
#include <vector>

#include "base/parallel.h"
#include "base/text.h"
#include "driver_version.h"
#include "storage/remote/driver.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kLibrary = "libtorchcairn_remote.so";
constexpr std::string_view kDriverVersion = TORCHCAIRN_DRIVER_VERSION;

constexpr const char* kPlaceVariable = "TORCHCAIRN_REMOTE_PATH";

// Our own lib/, that of the package torchcairn-remote, and the program's own search path.
std::vector<std::string> driver_places() {
  std::vector<std::string> places = {"$ORIGIN/", "$ORIGIN/../lib/",
                                     "$ORIGIN/../../torchcairn_remote/lib/"};
  const char* named = std::getenv(kPlaceVariable);  // NOLINT(*-mt-unsafe): only the import sets it.
  if (named != nullptr && *named != '\0') places.push_back(formatted("{}/", named));
  places.emplace_back();
  return places;
}

// The library stays loaded for good: its libraries' threads run its code.
auto* load_driver(const std::string& scheme) {
  std::string reason = formatted(
      "it is not installed, or is elsewhere and {} does not name its "
      "folder",
      kPlaceVariable);
  for (const std::string& place : driver_places()) {
    void* library = dlopen(formatted("{}{}", place, kLibrary).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      const std::string error = dlerror();  // NOLINT(*-mt-unsafe): glibc keeps one for each thread.
      if (error.find(formatted("{}: cannot open", kLibrary)) == std::string::npos) {
        reason = formatted("it does not load ({})", error);
      }
      continue;
    }
    auto* const version = reinterpret_cast<decltype(&torchcairn_driver_version)>(
        dlsym(library, "torchcairn_driver_version"));
    if (version != nullptr && version() == kDriverVersion) {
      return reinterpret_cast<decltype(&torchcairn_connect)>(dlsym(library, "torchcairn_connect"));
    }
    reason = formatted("the one that is installed belongs to another torchcairn than {}",
                       kDriverVersion);
  }
  throw StorageError(
      formatted("{} needs torchcairn's driver, but {}. Run `pip install "
                "\"torchcairn[remote]=={}\"`. If you build "
                "torchcairn from source, `pip install pyarrow` and build it again instead",
                quote(scheme + "://"), reason, kDriverVersion.substr(0, kDriverVersion.find('+'))));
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
  const bool is_host_name = std::ranges::all_of(host.substr(0, colon), [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  });
  if (!is_host_name || (host.empty() && scheme != "hdfs") || rest.find('?') != std::string::npos ||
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
  connect(scheme, host, sleep_unless_cancelled, connected);
  return connected;
}

}  // namespace torchcairn
