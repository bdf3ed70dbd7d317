// The library's side of driver.h.
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/process_local.h"
#include "base/text.h"
#include "driver_version.h"
#include "storage/remote/arrow_stores.h"
#include "storage/remote/driver.h"
#include "storage/remote/s3/bucket.h"

namespace torchcairn {
namespace {

// A client reads these once, so a change to any of them calls for a new one.
std::string client_settings() {
  std::string settings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    for (const std::string_view prefix :
         {"AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "SSL_CERT_", "TORCHCAIRN_S3_", "http_proxy",
          "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}) {
      if (text.starts_with(prefix)) settings += formatted("{}\n", text);
    }
  }
  return settings;
}

// Kept between calls, for their connections and credentials.
struct Clients {
  struct Client {
    std::string settings;
    std::shared_ptr<FileSystem> file_system;
  };

  std::mutex mutex;
  std::map<std::string, Client> by_url;
};

}  // namespace

const char* torchcairn_driver_version() { return TORCHCAIRN_DRIVER_VERSION; }

void torchcairn_connect(const std::string& scheme, const std::string& host, Pause pause,
                        std::shared_ptr<FileSystem>& connected) {
  auto& clients = process_local<Clients>();
  const std::scoped_lock lock(clients.mutex);
  Clients::Client& client = clients.by_url[formatted("{}://{}", scheme, host)];
  if (std::string settings = client_settings();
      !client.file_system || client.settings != settings) {
    client = {std::move(settings), scheme == "s3"   ? s3::open_bucket(host, pause)
                                   : scheme == "gs" ? open_gcs(host)
                                                    : open_hdfs(host)};
  }
  connected = client.file_system;
}

}  // namespace torchcairn
