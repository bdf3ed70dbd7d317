#include "storage/remote/s3/signer.h"

#include <aws/auth/signable.h>
#include <aws/auth/signing.h>
#include <aws/auth/signing_result.h>
#include <aws/http/proxy.h>

#include <cmath>

#include "storage/remote/environment.h"

namespace torchcairn::s3 {

const proxy_env_var_settings* proxies_of_environment() {
  static constexpr proxy_env_var_settings kEnabled{.env_var_type = AWS_HPEV_ENABLE};
  return &kEnabled;
}

Signer::Signer(std::shared_ptr<aws_tls_ctx> tls)
    : tls_(std::move(tls)), provider_(make_provider()) {}

// The runtime's usual chain has all but single sign-on.
std::shared_ptr<aws_credentials_provider> Signer::make_provider() const {
  const aws_credentials_provider_sso_options sign_on{.bootstrap = event_loops(),
                                                     .tls_ctx = tls_.get(),
                                                     .proxy_ev_settings = proxies_of_environment()};
  const auto signed_on = tls_ && setting({"AWS_ACCESS_KEY_ID"}).empty()
                             ? owned(aws_credentials_provider_new_sso(allocator(), &sign_on),
                                     aws_credentials_provider_release)
                             : nullptr;
  const aws_credentials_provider_cached_options cached{.source = signed_on.get()};
  const aws_credentials_provider_chain_default_options chain{
      .bootstrap = event_loops(),
      .tls_ctx = tls_.get(),
      .proxy_ev_settings = proxies_of_environment()};
  return required(signed_on ? aws_credentials_provider_new_cached(allocator(), &cached)
                            : aws_credentials_provider_new_chain_default(allocator(), &chain),
                  aws_credentials_provider_release, "look for credentials");
}

void Signer::renew() {
  const std::scoped_lock lock(mutex_);
  provider_ = make_provider();
}

double Signer::set_clock(double seconds_at_store) {
  const double skew = seconds_at_store - seconds_since_1970();
  return std::abs(skew_.exchange(skew) - skew);
}

int Signer::fetch(std::shared_ptr<const aws_credentials>& credentials) {
  constexpr double kSecondsBetweenSearches = 60;  // One may wait for a machine's metadata service.
  const std::scoped_lock lock(mutex_);
  if (since_none_were_found_ && since_none_were_found_->seconds() < kSecondsBetweenSearches)
    return 0;
  struct Search {
    Completion completion;
    const aws_credentials* found = nullptr;
  } search;
  const auto on_end = [](aws_credentials* found, int error, void* state) {
    if (found != nullptr) aws_credentials_acquire(found);
    static_cast<Search*>(state)->found = found;
    static_cast<Search*>(state)->completion.signal(error);
  };
  const int error = aws_credentials_provider_get_credentials(provider_.get(), on_end, &search) == 0
                        ? search.completion.wait()
                        : aws_last_error();
  credentials = owned(search.found, aws_credentials_release);
  if (credentials) has_had_credentials_ = true;
  if (has_had_credentials_ && !credentials)
    provider_ = make_provider();  // Providers cache failure.
  if (has_had_credentials_) return credentials ? 0 : std::max(error, 1);
  since_none_were_found_.emplace();
  return 0;
}

int Signer::sign(aws_http_message* request, std::string_view region) {
  std::shared_ptr<const aws_credentials> credentials;
  if (const int error = fetch(credentials); !credentials) return error;
  aws_signing_config_aws config{.config_type = AWS_SIGNING_CONFIG_AWS,
                                .algorithm = AWS_SIGNING_ALGORITHM_V4,
                                .signature_type = AWS_ST_HTTP_REQUEST_HEADERS,
                                .region = cursor_of(region),
                                .service = cursor_of("s3"),
                                .signed_body_value = g_aws_signed_body_value_unsigned_payload,
                                .signed_body_header = AWS_SBHT_X_AMZ_CONTENT_SHA256,
                                .credentials = credentials.get()};
  aws_date_time_init_epoch_secs(&config.date, seconds_since_1970() + skew_);
  struct Signing {
    aws_http_message* request;
    Completion completion;
  } signing{request};
  const auto on_end = [](aws_signing_result* result, int error, void* state) {
    auto& [message, completion] = *static_cast<Signing*>(state);
    if (error == 0 && aws_apply_signing_result_to_http_request(message, allocator(), result) != 0)
      error = aws_last_error();
    completion.signal(error);
  };
  const auto signable = required(aws_signable_new_http_request(allocator(), request),
                                 aws_signable_destroy, "sign a request");
  const auto* base = reinterpret_cast<const aws_signing_config_base*>(&config);
  return aws_sign_request_aws(allocator(), signable.get(), base, on_end, &signing) == 0
             ? signing.completion.wait()
             : aws_last_error();
}

}  // namespace torchcairn::s3
