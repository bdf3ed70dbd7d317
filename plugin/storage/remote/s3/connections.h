#pragma once

#include <aws/http/connection_manager.h>

#include <map>

#include "storage/remote/s3/settings.h"
#include "storage/remote/s3/signer.h"

namespace torchcairn::s3 {

using Headers = std::map<std::string, std::string, std::less<>>;  // By their names in lower case.

struct Request {
  std::string_view method;
  std::string key;
  std::string query{};  // Escaped already.
  Headers headers{};
  Bytes body{};
  std::span<const MutableBytes> into{};  // For the body of a success, in place of Response::body.
};

struct Response {
  int status = 0;
  int error = 0;  // The runtime's, if the exchange broke off.
  Headers headers{};
  std::string body{};
  uint64_t received = 0;  // Into the request's memory.

  bool is_success() const { return error == 0 && status / 100 == 2; }
  // Empty if there is none.
  std::string header(std::string_view name) const;
};

// The open connections to one bucket. Thread-safe.
class Connections {
 public:
  explicit Connections(const Settings& settings);

  // One attempt, on the runtime's threads, which this one waits for.
  Response exchange(const Request& request);
  Signer& signer() { return signer_; }

 private:
  std::shared_ptr<aws_http_message> message_for(const Request& request) const;

  Address address_;
  std::string region_;
  std::shared_ptr<aws_tls_ctx> tls_;
  Signer signer_;
  std::shared_ptr<aws_http_connection_manager> pool_;
};

}  // namespace torchcairn::s3
