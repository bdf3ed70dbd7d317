#include "storage/remote/s3/crt.h"

#include <aws/auth/auth.h>
#include <aws/cal/hash.h>
#include <aws/checksums/checksums.h>
#include <aws/checksums/crc.h>
#include <aws/common/byte_order.h>
#include <aws/common/date_time.h>
#include <aws/common/encoding.h>
#include <aws/common/uri.h>
#include <aws/common/xml_parser.h>
#include <aws/io/channel.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <thread>

#include "base/limits.h"
#include "base/process_local.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

struct EventLoops {
  std::mutex mutex;
  aws_client_bootstrap* bootstrap = nullptr;
};

// What `append` adds to a buffer with room for `size` bytes.
std::string written(size_t size, const auto& append) {
  std::string out(size, '\0');
  aws_byte_buf buffer = aws_byte_buf_from_empty_array(out.data(), size);
  buffer.allocator = allocator();  // Some insist on one, though there is no need to grow.
  if (append(&buffer) != AWS_OP_SUCCESS) fail_to("encode or decode a request's text");
  out.resize(buffer.len);
  return out;
}

std::string base64_of(std::string_view bytes) {
  const aws_byte_cursor cursor = cursor_of(bytes);
  return written(2 * bytes.size() + 4, [&](auto* out) { return aws_base64_encode(&cursor, out); });
}

}  // namespace

aws_allocator* allocator() {
  static aws_allocator* const started = [] {
    // A bundled OpenSSL would look for its configuration where it was built.
    if (TORCHCAIRN_BUNDLES_OPENSSL)
      OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, nullptr);
    // What one system call moves. The default is 16 KiB.
    g_aws_channel_max_fragment_size = 256 * kKiB;
    aws_auth_library_init(aws_default_allocator());
    aws_checksums_library_init(aws_default_allocator());
    return aws_default_allocator();
  }();
  return started;
}

aws_client_bootstrap* event_loops() {
  constexpr unsigned kMostThreads = 16;
  auto& loops = process_local<EventLoops>();
  const std::scoped_lock lock(loops.mutex);
  if (loops.bootstrap != nullptr) return loops.bootstrap;
  const auto threads = std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads);
  const auto group = required(aws_event_loop_group_new_default(allocator(), threads, nullptr),
                              aws_event_loop_group_release, "start threads");
  const aws_host_resolver_default_options resolving{.max_entries = 16, .el_group = group.get()};
  const auto resolver = required(aws_host_resolver_new_default(allocator(), &resolving),
                                 aws_host_resolver_release, "start threads");
  const aws_client_bootstrap_options options{group.get(), resolver.get()};
  loops.bootstrap = aws_client_bootstrap_new(allocator(), &options);
  if (loops.bootstrap == nullptr) fail_to("start threads");
  return loops.bootstrap;
}

void fail_to(std::string_view action) {
  throw StorageError(
      formatted("the S3 client cannot {}: {}", action, aws_error_str(aws_last_error())));
}

std::string url_path(std::string_view key) {
  const aws_byte_cursor cursor = cursor_of(key);
  return written(3 * key.size() + 1,
                 [&](auto* out) { return aws_byte_buf_append_encoding_uri_path(out, &cursor); });
}

std::string url_parameter(std::string_view value) {
  const aws_byte_cursor cursor = cursor_of(value);
  return written(3 * value.size() + 1,
                 [&](auto* out) { return aws_byte_buf_append_encoding_uri_param(out, &cursor); });
}

std::string without_xml_escapes(std::string_view text) {
  return written(text.size() + 1, [&](auto* out) {
    return aws_byte_buf_append_unescaped_xml(allocator(), cursor_of(text), out);
  });
}

std::string crc32_of(Bytes bytes) {
  const uint32_t sum = aws_hton32(
      aws_checksums_crc32_ex(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), 0));
  return base64_of({reinterpret_cast<const char*>(&sum), sizeof(sum)});
}

std::string md5_of(std::string_view text) {
  const aws_byte_cursor cursor = cursor_of(text);
  return base64_of(written(
      AWS_MD5_LEN, [&](auto* out) { return aws_md5_compute(allocator(), &cursor, out, 0); }));
}

double time_of(std::string_view date) {
  const aws_byte_cursor cursor = cursor_of(date);
  aws_date_time time{};
  const int error = aws_date_time_init_from_str_cursor(&time, &cursor, AWS_DATE_FORMAT_AUTO_DETECT);
  if (error != AWS_OP_SUCCESS) return 0;
  // The runtime drops the fraction that a listing may have.
  const std::string_view fraction = date.substr(std::min(date.find('.'), date.size()), 4);
  return static_cast<double>(time.timestamp) + parse_double(formatted("0{}", fraction)).value_or(0);
}

void Completion::signal(int error) {
  const std::scoped_lock lock(mutex_);
  error_ = error;
  signalled_.notify_one();
}

int Completion::wait() {
  std::unique_lock lock(mutex_);
  signalled_.wait(lock, [&] { return error_.has_value(); });
  return std::exchange(error_, {}).value_or(0);
}

}  // namespace torchcairn::s3
