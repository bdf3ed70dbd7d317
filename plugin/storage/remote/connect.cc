// The library's side of driver.h: sets up Arrow's clients from the environment.
#include <arrow/filesystem/gcsfs.h>
#include <arrow/filesystem/hdfs.h>
#include <arrow/filesystem/s3fs.h>
#include <arrow/util/config.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <tuple>

#include "base/limits.h"
#include "base/process_local.h"
#include "base/text.h"
#include "driver_version.h"
#include "storage/remote/arrow_file_system.h"
#include "storage/remote/driver.h"
#include "storage/remote/page_pool.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// The value of the first of these variables that has one.
std::string setting(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);  // NOLINT(*-mt-unsafe): nothing here sets one.
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

template <typename T>
T connected(arrow::Result<T> result, const std::string& url, std::string_view advice = "") {
  if (result.ok()) return std::move(result).ValueUnsafe();
  throw StorageError(
      formatted("cannot connect to {}: {}{}", quote(url), result.status().message(), advice));
}

arrow::io::IOContext io_context() { return arrow::io::IOContext(page_pool()); }

// Splits "http://host:9000/" into the scheme and the host that Arrow wants.
void set_endpoint(auto& options, std::string endpoint) {
  if (const size_t end = endpoint.find("://"); end != std::string::npos) {
    options.scheme = endpoint.substr(0, end);
    endpoint.erase(0, end + 3);
  }
  options.endpoint_override = endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
}

// The OpenSSL inside pyarrow looks for certificates only where its builder's system had them.
std::string system_certificates() {
  if (std::string named = setting({"SSL_CERT_FILE"}); !named.empty()) return named;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (access(path, R_OK) == 0) return path;
  }
  return "";
}

#ifdef ARROW_S3

// Arrow has no option for the size of an upload's parts.
constexpr uint64_t kS3PartSize = 10 * kMiB;
constexpr uint64_t kMostS3Parts = 10'000;

// The AWS SDK must be shut down before its static objects go, by whoever started it. A forked child
// lacks the SDK's threads and would crash in either step, so it exits at once instead.
void shut_down_s3_at_exit() {
  static const pid_t owner = getpid();
  const auto shut_down = [](int status, void*) {
    if (getpid() != owner) {
      std::fflush(nullptr);
      _exit(status);
    }
    std::ignore = arrow::fs::EnsureS3Finalized();
  };
  on_exit(shut_down, nullptr);
}

int64_t s3_attempts() {
  const std::string text = setting({"AWS_MAX_ATTEMPTS"});
  const int64_t attempts = text.empty() ? 11 : parse_int(text).value_or(0);
  if (attempts >= 1) return attempts;
  throw InvalidArgumentError(formatted("AWS_MAX_ATTEMPTS must be at least 1, not {}", quote(text)));
}

bool puts_bucket_in_host_name() {
  const std::string style = setting({"TORCHCAIRN_S3_ADDRESSING"});
  if (style.empty() || style == "auto" || style == "virtual") return style == "virtual";
  throw InvalidArgumentError(
      formatted("TORCHCAIRN_S3_ADDRESSING must be 'auto' or 'virtual', not {}", quote(style)));
}

arrow::fs::S3Options s3_options(const std::string& bucket) {
  auto options = arrow::fs::S3Options::Defaults();
  set_endpoint(options, setting({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}));
  options.force_virtual_addressing = puts_bucket_in_host_name();
  options.region = setting({"AWS_REGION", "AWS_DEFAULT_REGION"});
  if (options.region.empty() && options.endpoint_override.empty()) {
    options.region = arrow::fs::ResolveS3BucketRegion(bucket).ValueOr("");
  }
  options.tls_ca_file_path = setting({"AWS_CA_BUNDLE"});
  if (options.tls_ca_file_path.empty()) options.tls_ca_file_path = system_certificates();
  // Arrow's own strategy gives up after 6 s. This one doubles its pauses from 50 ms on.
  options.retry_strategy =
      arrow::fs::S3RetryStrategy::GetAwsDefaultRetryStrategy(s3_attempts() - 1);
  options.connect_timeout = 10;
  options.request_timeout = 60;  // Without a byte moving. The default of 3 s fails a busy store.
  // Background writes queue parts without bound. The engine writes several files at once instead.
  options.background_writes = false;
  options.allow_delayed_open = true;  // A small file takes one request instead of three.
  return options;
}

ArrowStore connect_s3(const std::string& bucket) {
  const std::string url = "s3://" + bucket;
  const bool starts_sdk = !arrow::fs::IsS3Initialized();
  if (const arrow::Status status = arrow::fs::EnsureS3Initialized(); !status.ok()) {
    throw StorageError(formatted("cannot connect to {}: {}", quote(url), status.message()));
  }
  // Exit handlers run in reverse order. Registering ours after the first client is made lets it run
  // before that client's static objects are destroyed.
  const std::shared_ptr<void> on_return(nullptr, [&](void*) {
    if (starts_sdk) shut_down_s3_at_exit();
  });
  return {.files = connected(arrow::fs::S3FileSystem::Make(s3_options(bucket), io_context()), url),
          .prefix = "s3://",
          .bucket = bucket,
          .can_abort = true,
          .write_buffer = kS3PartSize,
          .largest_file = kMostS3Parts * kS3PartSize,
          .if_denied =
              "Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or "
              "the machine's role), and that they may list, get, put and delete there",
          .if_unreachable = "Check the network, AWS_ENDPOINT_URL and AWS_CA_BUNDLE"};
}

#endif
#ifdef ARROW_GCS

ArrowStore connect_gcs(const std::string& bucket) {
  const std::string emulator = setting({"STORAGE_EMULATOR_HOST"});
  auto options =
      emulator.empty() ? arrow::fs::GcsOptions::Defaults() : arrow::fs::GcsOptions::Anonymous();
  set_endpoint(options, emulator);
  options.retry_limit_seconds = 60;  // The default is a quarter of an hour.
  return {
      .files = connected(arrow::fs::GcsFileSystem::Make(options, io_context()), "gs://" + bucket),
      .prefix = "gs://",
      .bucket = bucket,
      .lists_prefixes = false,
      .write_buffer = 20 * kMiB,  // Its client has buffers of its own, which come from malloc.
      .if_denied =
          "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS or the machine's service "
          "account), and that they may list, get, create and delete objects there",
      .if_unreachable = "Check the network and the credentials"};
}

#endif
#ifdef ARROW_HDFS

// Zero, for the port as for the replication, leaves the choice to Hadoop's configuration.
ArrowStore connect_hdfs(const std::string& host) {
  const std::string url = "hdfs://" + host;
  const std::vector<std::string_view> parts = split(host, ':');
  arrow::fs::HdfsOptions options;
  options.ConfigureEndPoint(host.empty() ? "default" : formatted("hdfs://{}", parts[0]),
                            static_cast<int>(parts.size() > 1 ? *parse_int(parts[1]) : 0));
  options.ConfigureReplication(0);
  return {.files = connected(arrow::fs::HadoopFileSystem::Make(options, io_context()), url,
                             ". HDFS needs Java and Hadoop's libhdfs: set JAVA_HOME, HADOOP_HOME "
                             "and CLASSPATH=$(hadoop classpath --glob)"),
          .prefix = url};
}

#endif

ArrowStore connect(const std::string& scheme, [[maybe_unused]] const std::string& host) {
#ifdef ARROW_S3
  if (scheme == "s3") return connect_s3(host);
#endif
#ifdef ARROW_GCS
  if (scheme == "gs") return connect_gcs(host);
#endif
#ifdef ARROW_HDFS
  if (scheme == "hdfs") return connect_hdfs(host);
#endif
  throw StorageError(formatted(
      "this Arrow was built without {}. Build torchcairn with pyarrow or conda-forge's libarrow",
      quote(scheme + "://")));
}

// A client reads these once, so a change to any of them calls for a new one.
std::string client_settings() {
  std::string settings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    for (const std::string_view prefix :
         {"AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "SSL_CERT_", "TORCHCAIRN_S3_"}) {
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

void torchcairn_connect(const std::string& scheme, const std::string& host,
                        std::shared_ptr<FileSystem>& connected) {
  auto& clients = process_local<Clients>();
  const std::scoped_lock lock(clients.mutex);
  Clients::Client& client = clients.by_url[formatted("{}://{}", scheme, host)];
  if (std::string settings = client_settings();
      !client.file_system || client.settings != settings) {
    client = {std::move(settings), make_arrow_file_system(connect(scheme, host))};
  }
  connected = client.file_system;
}

}  // namespace torchcairn
