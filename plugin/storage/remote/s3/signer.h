#pragma once

#include <aws/auth/credentials.h>
#include <aws/http/request_response.h>

#include <atomic>

#include "base/stopwatch.h"
#include "storage/remote/s3/crt.h"

namespace torchcairn::s3 {

// Signs requests with the credentials that AWS's own tools would find. Thread-safe.
class Signer {
 public:
  // `tls` may be null.
  explicit Signer(std::shared_ptr<aws_tls_ctx> tls);

  // Without any credentials it leaves the request as it is, for a public bucket. Returns an error
  // code if those that it had cannot be renewed.
  int sign(aws_http_message* request, std::string_view region);

  bool is_anonymous() const { return !has_had_credentials_; }

  // After the store has said that they have expired.
  void renew();
  // Signs by the store's time from now on. Returns by how many seconds that moves the clock.
  double set_clock(double seconds_at_store);

 private:
  std::shared_ptr<aws_credentials_provider> make_provider() const;
  int fetch(std::shared_ptr<const aws_credentials>& credentials);

  std::shared_ptr<aws_tls_ctx> tls_;
  std::mutex mutex_;
  std::shared_ptr<aws_credentials_provider> provider_;
  std::atomic<bool> has_had_credentials_ = false;
  std::optional<Stopwatch> since_none_were_found_;
  std::atomic<double> skew_ = 0;
};

// Has http_proxy, https_proxy and no_proxy apply.
const proxy_env_var_settings* proxies_of_environment();

}  // namespace torchcairn::s3
