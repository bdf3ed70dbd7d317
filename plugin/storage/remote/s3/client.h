#pragma once

#include "storage/remote/driver.h"
#include "storage/remote/s3/connections.h"
#include "storage/remote/s3/xml.h"

namespace torchcairn::s3 {

// Requests to one bucket: their retries, their conditions and their errors. Thread-safe.
class Client {
 public:
  Client(Settings settings, Pause pause);

  const Settings& settings() const { return settings_; }
  std::string url_of(std::string_view key) const;

  // One attempt, whose response is taken a part at a time.
  std::unique_ptr<Exchange> start(const Request& request) { return connections_.start(request); }
  // Repeats a request that fails for a passing reason, and returns the last response.
  Response send(const Request& request);
  // The same, but it throws unless that is a success.
  Response must(const Request& request, std::string_view action);
  // A NotFoundError only if the store itself says that the key is missing.
  [[noreturn]] void fail(const Response& response, std::string_view action, std::string_view key);

  // Sends the request that makes an object, on the condition that the key still has what was seen
  // there: `replaced` is its ETag, or empty. So a copy of the request that arrives late changes
  // nothing. `mark` is the object's kMarkHeader, by which it is known if the reply is lost.
  void create(const Request& request, const std::string& mark, std::string replaced = "");

  // An upload that cannot be aborted now is tried again after the next create().
  void abort_upload(Request request) noexcept;

 private:
  bool may_pass(const Response& response, const std::string& code);
  void abort_stranded();

  Settings settings_;
  Pause pause_;
  Connections connections_;
  std::atomic<bool> takes_conditions_ = true;
  std::mutex mutex_;
  std::vector<Request> stranded_;
};

constexpr std::string_view kCopySourceHeader = "x-amz-copy-source";
constexpr std::string_view kMarkHeader = "x-amz-meta-torchcairn-write";

// Such as "NoSuchKey". Empty for a success, and where there is no body to say.
std::string error_code_of(const Response& response);

}  // namespace torchcairn::s3
