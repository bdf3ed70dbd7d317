#include "storage/remote/s3/connections.h"

#include <aws/http/connection.h>
#include <aws/io/channel.h>
#include <aws/io/socket.h>
#include <aws/io/stream.h>
#include <aws/io/tls_channel_handler.h>

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

constexpr uint32_t kConnectMilliseconds = 10'000;
constexpr uint32_t kLongestStallSeconds = 60;
constexpr uint64_t kIdleMilliseconds = 15'000;  // Amazon closes a connection after about 20 s.
constexpr size_t kMostConnections = 1024;
constexpr size_t kLargestReply = 64 * kMiB;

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

// What the runtime's threads fill in. An exception must not pass through their C.
class Exchange {
 public:
  explicit Exchange(std::span<const MutableBytes> into) : into_(into), has_target_(!into.empty()) {}

  Response run(aws_http_connection_manager* pool, aws_http_message* message) && {
    aws_http_connection_manager_acquire_connection(pool, on_connection, this);
    response_.error = completion_.wait();
    if (response_.error == AWS_IO_SOCKET_CLOSED)
      response_.error = AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE;
    if (response_.error != 0) return std::move(response_);
    const aws_http_make_request_options options{.self_size = sizeof(options),
                                                .request = message,
                                                .user_data = this,
                                                .on_response_headers = on_headers,
                                                .on_response_body = on_body,
                                                .on_complete = on_complete};
    aws_http_stream* stream = aws_http_connection_make_request(connection_, &options);
    response_.error = stream != nullptr && aws_http_stream_activate(stream) == 0
                          ? completion_.wait()
                          : aws_last_error();
    aws_http_stream_release(stream);
    aws_http_connection_manager_release_connection(pool, connection_);
    return std::move(response_);
  }

 private:
  static Exchange& self(void* state) { return *static_cast<Exchange*>(state); }

  static void on_connection(aws_http_connection* connection, int error, void* state) {
    self(state).connection_ = connection;
    self(state).completion_.signal(error);
  }

  static int on_headers(aws_http_stream* stream, aws_http_header_block block,
                        const aws_http_header* headers, size_t count, void* state) try {
    if (block != AWS_HTTP_HEADER_BLOCK_MAIN) return AWS_OP_SUCCESS;
    Response& response = self(state).response_;
    for (const aws_http_header& header : std::span(headers, count)) {
      std::string name(text_of(header.name));
      for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
      response.headers[name] = text_of(header.value);
    }
    return aws_http_stream_get_incoming_response_status(stream, &response.status);
  } catch (const std::bad_alloc&) {
    return aws_raise_error(AWS_ERROR_OOM);
  }

  static int on_body(aws_http_stream* /*stream*/, const aws_byte_cursor* data, void* state) try {
    return self(state).take(text_of(*data)) ? AWS_OP_SUCCESS
                                            : aws_raise_error(AWS_ERROR_SHORT_BUFFER);
  } catch (const std::bad_alloc&) {
    return aws_raise_error(AWS_ERROR_OOM);
  }

  static void on_complete(aws_http_stream* stream, int error, void* state) {
    aws_http_stream_get_incoming_response_status(stream, &self(state).response_.status);
    self(state).completion_.signal(error);
  }

  // Says whether there was room.
  bool take(std::string_view data) {
    if (!has_target_ || response_.status / 100 != 2)
      return (response_.body += data).size() <= kLargestReply;
    while (!data.empty()) {
      if (room_.empty() && into_.empty()) return false;
      if (room_.empty()) room_ = std::exchange(into_, into_.subspan(1)).front();
      const size_t count = data.copy(reinterpret_cast<char*>(room_.data()), room_.size());
      room_ = room_.subspan(count);
      data.remove_prefix(count);
      response_.received += count;
    }
    return true;
  }

  std::span<const MutableBytes> into_;
  bool has_target_;
  MutableBytes room_;
  aws_http_connection* connection_ = nullptr;
  Completion completion_;
  Response response_;
};

}  // namespace

std::string Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Connections::Connections(const Settings& settings)
    : address_(Address::of(settings)),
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
      .socket_options = &socket,
      .tls_connection_options = address_.has_tls ? &tls : nullptr,
      .monitoring_options = &stalls,
      .host = host,
      .port = address_.port,
      .proxy_ev_settings = proxies_of_environment(),
      .max_connections = kMostConnections,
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

Response Connections::exchange(const Request& request) {
  const std::shared_ptr<aws_http_message> message = message_for(request);
  if (const int error = signer_.sign(message.get(), region_)) return {.error = error};
  return Exchange(request.into).run(pool_.get(), message.get());
}

}  // namespace torchcairn::s3
