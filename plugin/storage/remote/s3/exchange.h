#pragma once

#include <aws/http/connection_manager.h>
#include <aws/http/request_response.h>

#include <functional>
#include <map>

#include "storage/remote/driver.h"
#include "storage/remote/s3/crt.h"

namespace torchcairn::s3 {

using Headers = std::map<std::string, std::string, std::less<>>;  // By their names in lower case.

struct Response {
  int status = 0;
  int error = 0;  // The runtime's, if the exchange broke off.
  Headers headers{};
  std::string body{};
  uint64_t received = 0;  // Into the caller's memory.

  bool is_success() const { return error == 0 && status / 100 == 2; }
  // Empty if there is none.
  std::string header(std::string_view name) const;
};

// How much of a body may arrive unasked. With none, a proxy's answer to CONNECT would not either.
constexpr size_t kFirstWindow = 1;

// One request on one connection. The runtime's threads move the bytes while the caller waits, and
// leave them in the socket between its calls. Destroying it early closes the connection.
class Exchange {
 public:
  // Sends nothing, and has failed with the runtime's `error`.
  explicit Exchange(int error) : response_{.error = error} {}
  Exchange(std::shared_ptr<aws_http_connection_manager> pool,
           std::shared_ptr<aws_http_message> message, Pause pause);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  // Fills `into` from the body of a success, unless the response ends first.
  Response receive(std::span<const MutableBytes> into);
  // Waits for the end. Without `into`, the rest of the body goes to the response.
  Response finish(std::span<const MutableBytes> into = {});

 private:
  static void on_connection(aws_http_connection* connection, int error, void* state);
  static int on_headers(aws_http_stream* stream, aws_http_header_block block,
                        const aws_http_header* headers, size_t count, void* state);
  static int on_body(aws_http_stream* stream, const aws_byte_cursor* data, void* state);
  static void on_complete(aws_http_stream* stream, int error, void* state);

  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_done);
  // The first call sends the request.
  void aim_at(std::span<const MutableBytes> into);
  bool take(std::string_view data);

  std::shared_ptr<aws_http_connection_manager> pool_;
  std::shared_ptr<aws_http_message> message_;
  Pause pause_ = nullptr;
  aws_http_connection* connection_ = nullptr;
  aws_http_stream* stream_ = nullptr;
  Completion connected_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Response response_;
  bool has_started_ = false;
  bool is_running_ = false;
  uint64_t allowed_ = kFirstWindow;
  std::span<const MutableBytes> into_;
  MutableBytes room_;
  std::optional<uint64_t> goal_;  // What `received` is once the caller's memory is full.
};

}  // namespace torchcairn::s3
