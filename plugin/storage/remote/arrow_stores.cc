#include "storage/remote/arrow_stores.h"

#include <arrow/filesystem/gcsfs.h>
#include <arrow/filesystem/hdfs.h>
#include <arrow/memory_pool.h>
#include <arrow/util/config.h>
#include <unistd.h>

#include "base/limits.h"
#include "base/text.h"
#include "storage/remote/arrow_file_system.h"
#include "storage/remote/environment.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

template <typename T>
T connected(arrow::Result<T> result, const std::string& url, std::string_view advice = "") {
  if (result.ok()) return std::move(result).ValueUnsafe();
  throw StorageError(
      formatted("cannot connect to {}: {}{}", quote(url), result.status().message(), advice));
}

// Arrow's default pool keeps the memory that is freed.
[[maybe_unused]] arrow::io::IOContext io_context() {
  return arrow::io::IOContext(arrow::system_memory_pool());
}

[[noreturn, maybe_unused]] void fail_without(std::string_view scheme) {
  throw StorageError(formatted(
      "this Arrow was built without {}. Build torchcairn with pyarrow or conda-forge's libarrow",
      quote(scheme)));
}

}  // namespace

std::shared_ptr<FileSystem> open_gcs([[maybe_unused]] const std::string& bucket) {
#ifdef ARROW_GCS
  std::string emulator = setting({"STORAGE_EMULATOR_HOST"});
  auto options =
      emulator.empty() ? arrow::fs::GcsOptions::Defaults() : arrow::fs::GcsOptions::Anonymous();
  if (const size_t end = emulator.find("://"); end != std::string::npos) {
    options.scheme = emulator.substr(0, end);
    emulator.erase(0, end + 3);
  }
  options.endpoint_override = emulator.substr(0, emulator.find_last_not_of('/') + 1);
  options.retry_limit_seconds = 60;  // The default is a quarter of an hour.
  return make_arrow_file_system(
      {.files = connected(arrow::fs::GcsFileSystem::Make(options, io_context()), "gs://" + bucket),
       .prefix = "gs://",
       .bucket = bucket,
       .write_buffer = 20 * kMiB,
       .if_denied =
           "Check the credentials (GOOGLE_APPLICATION_CREDENTIALS or the machine's service "
           "account), and that they may list, get, create and delete objects there",
       .if_unreachable = "Check the network and the credentials"});
#else
  fail_without("gs://");
#endif
}

// Zero, for the port as for the replication, leaves the choice to Hadoop's configuration.
std::shared_ptr<FileSystem> open_hdfs([[maybe_unused]] const std::string& host) {
#ifdef ARROW_HDFS
  const std::string url = "hdfs://" + host;
  static const pid_t java_process = getpid();
  if (getpid() != java_process) {
    throw UnsupportedError(formatted(
        "cannot reach {} from a forked process, which lacks the threads of Hadoop's Java. "
        "Start it with multiprocessing's 'spawn'",
        quote(url)));
  }
  const std::vector<std::string_view> parts = split(host, ':');
  arrow::fs::HdfsOptions options;
  options.ConfigureEndPoint(host.empty() ? "default" : formatted("hdfs://{}", parts[0]),
                            static_cast<int>(parts.size() > 1 ? *parse_int(parts[1]) : 0));
  options.ConfigureReplication(0);
  return make_arrow_file_system(
      {.files = connected(arrow::fs::HadoopFileSystem::Make(options, io_context()), url,
                          ". HDFS needs Java and Hadoop's libhdfs: set JAVA_HOME, HADOOP_HOME "
                          "and CLASSPATH=$(hadoop classpath --glob)"),
       .prefix = url,
       .if_denied =
           "Check HADOOP_USER_NAME or the Kerberos ticket, and the directory's permissions",
       .if_unreachable = "Check that the name node and the data nodes are up"});
#else
  fail_without("hdfs://");
#endif
}

}  // namespace torchcairn
