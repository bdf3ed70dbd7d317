#include "storage/remote/s3/exchange.h"

#include <aws/http/connection.h>
#include <aws/io/io.h>

#include <cctype>
#include <utility>

#include "base/limits.h"

namespace torchcairn::s3 {
namespace {

constexpr size_t kLargestReply = 64 * kMiB;
constexpr size_t kAnyLength = size_t{1} << 50U;

}  // namespace

std::string Response::header(std::string_view name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

Exchange::Exchange(std::shared_ptr<aws_http_connection_manager> pool,
                   std::shared_ptr<aws_http_message> message, Pause pause)
    : pool_(std::move(pool)), message_(std::move(message)), pause_(pause) {
  aws_http_connection_manager_acquire_connection(pool_.get(), on_connection, this);
  if (const int error = connected_.wait()) {
    response_.error = error == AWS_IO_SOCKET_CLOSED ? AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE : error;
    return;
  }
  const aws_http_make_request_options options{.self_size = sizeof(options),
                                              .request = message_.get(),
                                              .user_data = this,
                                              .on_response_headers = on_headers,
                                              .on_response_body = on_body,
                                              .on_complete = on_complete};
  stream_ = aws_http_connection_make_request(connection_, &options);
  if (stream_ == nullptr) response_.error = aws_last_error();
}

Exchange::~Exchange() {
  std::unique_lock lock(mutex_);
  if (is_running_) aws_http_connection_close(connection_);
  changed_.wait(lock, [&] { return !is_running_; });
  aws_http_stream_release(stream_);
  if (connection_ != nullptr)
    aws_http_connection_manager_release_connection(pool_.get(), connection_);
}

// Work that is cancelled still clears up, so only a long wait is given up.
void Exchange::await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& is_done) {
  while (!changed_.wait_for(lock, std::chrono::seconds(1), is_done)) pause_(1e-6);
}

void Exchange::aim_at(std::span<const MutableBytes> into) {
  into_ = into;
  room_ = {};
  goal_ = into.empty() ? std::nullopt : std::optional(response_.received);
  for (const MutableBytes part : into) *goal_ += part.size();
  if (stream_ == nullptr || std::exchange(has_started_, true)) return;
  is_running_ = aws_http_stream_activate(stream_) == AWS_OP_SUCCESS;
  if (!is_running_) response_.error = aws_last_error();
}

Response Exchange::receive(std::span<const MutableBytes> into) {
  std::unique_lock lock(mutex_);
  aim_at(into);
  if (is_running_)
    aws_http_stream_update_window(stream_, goal_.value() - std::exchange(allowed_, *goal_));
  await(lock, [&] { return !is_running_ || response_.received == goal_; });
  return response_;
}

Response Exchange::finish(std::span<const MutableBytes> into) {
  std::unique_lock lock(mutex_);
  aim_at(into);
  if (is_running_) aws_http_stream_update_window(stream_, kAnyLength);
  await(lock, [&] { return !is_running_; });
  return std::move(response_);
}

// Says whether there was room.
bool Exchange::take(std::string_view data) {
  if (!goal_ || response_.status / 100 != 2)
    return (response_.body += data).size() <= kLargestReply;
  while (!data.empty()) {
    if (room_.empty() && into_.empty()) return false;
    if (room_.empty()) room_ = std::exchange(into_, into_.subspan(1)).front();
    const size_t count = data.copy(reinterpret_cast<char*>(room_.data()), room_.size());
    room_ = room_.subspan(count);
    data.remove_prefix(count);
    response_.received += count;
  }
  if (response_.received == goal_) changed_.notify_one();
  return true;
}

void Exchange::on_connection(aws_http_connection* connection, int error, void* state) {
  auto& self = *static_cast<Exchange*>(state);
  self.connection_ = connection;
  self.connected_.signal(error);
}

// An exception must not pass through the runtime's C.
int Exchange::on_headers(aws_http_stream* stream, aws_http_header_block block,
                         const aws_http_header* headers, size_t count, void* state) try {
  if (block != AWS_HTTP_HEADER_BLOCK_MAIN) return AWS_OP_SUCCESS;
  auto& self = *static_cast<Exchange*>(state);
  const std::scoped_lock lock(self.mutex_);
  for (const aws_http_header& header : std::span(headers, count)) {
    std::string name(text_of(header.name));
    for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
    self.response_.headers[name] = text_of(header.value);
  }
  aws_http_stream_get_incoming_response_status(stream, &self.response_.status);
  if (self.response_.status / 100 != 2) aws_http_stream_update_window(stream, kAnyLength);
  return AWS_OP_SUCCESS;
} catch (const std::bad_alloc&) {
  return aws_raise_error(AWS_ERROR_OOM);
}

int Exchange::on_body(aws_http_stream* /*stream*/, const aws_byte_cursor* data, void* state) try {
  auto& self = *static_cast<Exchange*>(state);
  const std::scoped_lock lock(self.mutex_);
  return self.take(text_of(*data)) ? AWS_OP_SUCCESS : aws_raise_error(AWS_ERROR_SHORT_BUFFER);
} catch (const std::bad_alloc&) {
  return aws_raise_error(AWS_ERROR_OOM);
}

void Exchange::on_complete(aws_http_stream* stream, int error, void* state) {
  auto& self = *static_cast<Exchange*>(state);
  const std::scoped_lock lock(self.mutex_);
  aws_http_stream_get_incoming_response_status(stream, &self.response_.status);
  self.response_.error = error;
  self.is_running_ = false;
  self.changed_.notify_one();
}

}  // namespace torchcairn::s3
