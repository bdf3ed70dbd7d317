#include "storage/remote/s3/connections.h"

#include <aws/http/connection.h>
#include <aws/io/channel.h>
#include <aws/io/socket.h>
#include <aws/io/stream.h>
#include <aws/io/tls_channel_handler.h>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

constexpr uint32_t kConnectMilliseconds = 10'000;
constexpr uint32_t kLongestStallSeconds = 60;
constexpr uint64_t kIdleMilliseconds = 15'000;  // Amazon closes a connection after about 20 s.
constexpr size_t kMostConnections = 1024;

// Null if it cannot be had, and is not needed.
std::shared_ptr<aws_tls_ctx> make_tls(const std::string& certificates, bool is_needed) {
  aws_tls_ctx_options options{};
  aws_tls_ctx_options_init_default_client(&options, allocator());
  const auto cleaning = owned(&options, aws_tls_ctx_options_clean_up);
  const bool has_certificates =
      certificates.empty() || aws_tls_ctx_options_override_default_trust_store_from_path(
                                  &options, nullptr, certificates.c_str()) == 0;
  aws_tls_ctx* tls = has_certificates ? aws_tls_client_ctx_new(allocator(), &options) : nullptr;
  if (tls != nullptr || !is_needed) return owned(tls, aws_tls_ctx_release);
  fail_to(certificates.empty() ? "find the system's certificates. Set AWS_CA_BUNDLE"
                               : "read the certificates in " + quote(certificates));
}

// After a failed handshake, s2n holds the connection for up to 30 s unless the socket has closed.
// That guards the timing of secrets, and a client that rejects a certificate has none.
void end_failed_handshake(aws_channel_handler* /*handler*/, aws_channel_slot* slot, int error,
                          void* /*state*/) {
  if (error != 0) aws_channel_shutdown(slot->channel, AWS_IO_SOCKET_CLOSED);
}

}  // namespace

Connections::Connections(const Settings& settings, Pause pause)
    : pause_(pause),
      address_(Address::of(settings)),
      region_(settings.region.empty() ? kDefaultRegion : settings.region),
      tls_(make_tls(settings.certificates, address_.has_tls)),
      signer_(tls_) {
  const aws_byte_cursor host = cursor_of(address_.host);
  aws_tls_connection_options tls{};
  const auto cleaning = owned(&tls, aws_tls_connection_options_clean_up);
  if (address_.has_tls) {
    aws_tls_connection_options_init_from_ctx(&tls, tls_.get());
    aws_tls_connection_options_set_server_name(&tls, allocator(), &host);
    tls.on_negotiation_result = end_failed_handshake;
  }
  const aws_socket_options socket{.connect_timeout_ms = kConnectMilliseconds};
  const aws_http_connection_monitoring_options stalls{1, kLongestStallSeconds};
  const aws_http_connection_manager_options options{
      .bootstrap = event_loops(),
      .initial_window_size = kFirstWindow,
      .socket_options = &socket,
      .tls_connection_options = address_.has_tls ? &tls : nullptr,
      .monitoring_options = &stalls,
      .host = host,
      .port = address_.port,
      .proxy_ev_settings = proxies_of_environment(),
      .max_connections = kMostConnections,
      .enable_read_back_pressure = true,
      .max_connection_idle_in_milliseconds = kIdleMilliseconds};
  pool_ = required(aws_http_connection_manager_new(allocator(), &options),
                   aws_http_connection_manager_release, "open connections");
}

std::shared_ptr<aws_http_message> Connections::message_for(const Request& request) const {
  const auto message =
      required(aws_http_message_new_request(allocator()), aws_http_message_release, "ask");
  const bool needs_slash = !request.key.empty() || address_.path.empty();
  const std::string target =
      formatted("{}{}{}{}{}", address_.path, needs_slash ? "/" : "", url_path(request.key),
                request.query.empty() ? "" : "?", request.query);
  aws_http_message_set_request_method(message.get(), cursor_of(request.method));
  aws_http_message_set_request_path(message.get(), cursor_of(target));
  Headers headers = request.headers;
  headers["host"] = address_.host_header;
  headers["user-agent"] = "torchcairn";
  if (request.method == "PUT" || request.method == "POST")
    headers["content-length"] = std::to_string(request.body.size());
  for (const auto& [name, value] : headers)
    aws_http_message_add_header(message.get(), {cursor_of(name), cursor_of(value)});
  if (request.body.empty()) return message;
  const aws_byte_cursor bytes =
      aws_byte_cursor_from_array(request.body.data(), request.body.size());
  const auto body = required(aws_input_stream_new_from_cursor(allocator(), &bytes),
                             aws_input_stream_release, "ask");
  aws_http_message_set_body_stream(message.get(), body.get());
  return message;
}

std::unique_ptr<Exchange> Connections::start(const Request& request) {
  const std::shared_ptr<aws_http_message> message = message_for(request);
  if (const int error = signer_.sign(message.get(), region_))
    return std::make_unique<Exchange>(error);
  return std::make_unique<Exchange>(pool_, message, pause_);
}

}  // namespace torchcairn::s3
