#pragma once

#include "storage/remote/s3/exchange.h"
#include "storage/remote/s3/settings.h"
#include "storage/remote/s3/signer.h"

namespace torchcairn::s3 {

struct Request {
  std::string_view method;
  std::string key;
  std::string query{};  // Escaped already.
  Headers headers{};
  Bytes body{};
  std::span<const MutableBytes> into{};  // For the body of a success, in place of Response::body.
};

// The open connections to one bucket. Thread-safe.
class Connections {
 public:
  Connections(const Settings& settings, Pause pause);

  // One attempt. The request's body must outlive it.
  std::unique_ptr<Exchange> start(const Request& request);
  Response exchange(const Request& request) { return start(request)->finish(request.into); }
  Signer& signer() { return signer_; }

 private:
  std::shared_ptr<aws_http_message> message_for(const Request& request) const;

  Pause pause_;
  Address address_;
  std::string region_;
  std::shared_ptr<aws_tls_ctx> tls_;
  Signer signer_;
  std::shared_ptr<aws_http_connection_manager> pool_;
};

}  // namespace torchcairn::s3
