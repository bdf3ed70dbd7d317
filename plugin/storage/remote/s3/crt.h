// C++ manners for the AWS Common Runtime, which does the HTTP, TLS, signing and credentials.
#pragma once

#include <aws/common/byte_buf.h>
#include <aws/io/channel_bootstrap.h>

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "torchcairn/file_system.h"

namespace torchcairn::s3 {

// Starts the libraries if need be. They are never shut down, so a save may outlast main().
aws_allocator* allocator();
// The threads that move this process's requests.
aws_client_bootstrap* event_loops();

// Throws StorageError with the runtime's last error.
[[noreturn]] void fail_to(std::string_view action);

template <typename T, typename Result>
std::shared_ptr<T> owned(T* object, Result (*release)(T*)) {
  return object == nullptr ? nullptr : std::shared_ptr<T>(object, release);
}
template <typename T, typename Result>
std::shared_ptr<T> required(T* object, Result (*release)(T*), std::string_view action) {
  if (object == nullptr) fail_to(action);
  return owned(object, release);
}

inline aws_byte_cursor cursor_of(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}
inline std::string_view text_of(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

std::string url_path(std::string_view key);
std::string url_parameter(std::string_view value);
std::string without_xml_escapes(std::string_view text);
// In base 64.
std::string crc32_of(Bytes bytes);
std::string md5_of(std::string_view text);
// Seconds since 1970, from the date of a header or a listing. Zero if it is neither.
double time_of(std::string_view date);

// Lets a thread wait for a callback's error code.
class Completion {
 public:
  void signal(int error);
  int wait();

 private:
  std::mutex mutex_;
  std::condition_variable signalled_;
  std::optional<int> error_;
};

}  // namespace torchcairn::s3
