#include "storage/remote/s3/client.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

bool is_any_code_of(std::string_view code, std::initializer_list<std::string_view> codes) {
  return std::ranges::count(codes, code) > 0;
}

// Amazon names the region of a bucket in any answer about it.
Settings with_region(Settings settings, Pause pause) {
  if (!settings.region.empty() || !settings.endpoint.empty()) return settings;
  Connections anywhere(settings, pause);
  for (int64_t attempt = 0; attempt < std::min<int64_t>(settings.attempts, 3); ++attempt) {
    settings.region = anywhere.exchange({"HEAD", ""}).header("x-amz-bucket-region");
    if (!settings.region.empty()) break;
  }
  return settings;
}

// The wait doubles from 50 ms, and is partly random, so that ranks do not come back together. A
// store that allows one write a second to a key gets that second.
double seconds_before_retry(int64_t attempt, const Response& response) {
  const double longest = std::min(0.05 * std::exp2(static_cast<double>(attempt - 1)), 12.0);
  std::random_device random;
  return std::uniform_real_distribution(longest / 2, longest)(random) +
         (response.status == 429 ? 1 : 0);
}

std::string way_out_of(const Response& response, const std::string& code,
                       const Settings& settings) {
  if (response.status == 401 || response.status == 403 || code == "ExpiredToken") {
    return ". Check the credentials (AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or "
           "the machine's role), and that they may list, get, put and delete there";
  }
  const std::string region = response.header("x-amz-bucket-region");
  if (!region.empty() && region != (settings.region.empty() ? kDefaultRegion : settings.region))
    return ". Check AWS_REGION: the bucket is in " + quote(region);
  if (response.status == 400)
    return ". Check the bucket's name, and that the path has no '//' or '..'";
  if (response.status == 429 || response.status >= 500)
    return ". Try again later, or raise AWS_MAX_ATTEMPTS";
  return code.empty()
             ? ". Check the network, the proxy variables, AWS_ENDPOINT_URL and AWS_CA_BUNDLE"
             : "";
}

}  // namespace

std::string error_code_of(const Response& response) {
  const Xml body(response.is_success() ? "" : response.body);
  return body.name() == "Error" ? body.text("Code") : "";
}

Client::Client(Settings settings, Pause pause)
    : settings_(with_region(std::move(settings), pause)),
      pause_(pause),
      connections_(settings_, pause) {}

std::string Client::url_of(std::string_view key) const {
  return formatted("s3://{}{}{}", settings_.bucket, key.empty() ? "" : "/", key);
}

bool Client::may_pass(const Response& response, const std::string& code) {
  if (is_any_code_of(code, {"ExpiredToken", "TokenRefreshRequired"})) {
    connections_.signer().renew();
    return true;
  }
  // The answer to a HEAD has no code, so the date has to tell.
  constexpr double kLargestSkew = 240;
  const double date = time_of(response.header("date"));
  if (response.status == 403 && date > 0 && connections_.signer().set_clock(date) > kLargestSkew)
    return true;
  if (response.status < 300) return true;
  return response.status == 408 || response.status == 429 ||
         (response.status >= 500 && response.status != 501) ||
         is_any_code_of(code,
                        {"RequestTimeout", "SlowDown", "OperationAborted", "IncompleteBody",
                         "ConditionalRequestConflict", "BadDigest", "XAmzContentChecksumMismatch"});
}

Response Client::send(const Request& request) {
  // Through a proxy, each failed handshake takes up to that long.
  constexpr double kPatienceForHandshakes = 10;
  const Stopwatch stopwatch;
  for (int64_t attempt = 1;; ++attempt) {
    Response response = connections_.exchange(request);
    // A long operation has sent its status by the time that it fails.
    const bool is_long = request.method == "POST" || request.headers.contains(kCopySourceHeader);
    if (is_long && response.is_success() && Xml(response.body).name() == "Error")
      response.status = 500;
    const bool is_hopeless = response.error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE &&
                             stopwatch.seconds() > kPatienceForHandshakes;
    if (response.is_success() || attempt >= settings_.attempts || is_hopeless ||
        !may_pass(response, error_code_of(response)))
      return response;
    pause_(seconds_before_retry(attempt, response));
  }
}

Response Client::must(const Request& request, std::string_view action) {
  Response response = send(request);
  if (!response.is_success()) fail(response, action, request.key);
  return response;
}

void Client::fail(const Response& response, std::string_view action, std::string_view key) {
  const std::string code = error_code_of(response);
  if (code == "NoSuchBucket") {
    throw StorageError(
        formatted("the bucket {} does not exist. Check its name and the endpoint, or create it",
                  quote(url_of(""))));
  }
  // The store's own message may repeat a credential.
  std::string cause =
      response.status < 300 && response.error != 0
          ? aws_error_str(response.error)
          : formatted("HTTP {}{}{}", response.status, code.empty() ? "" : " ", code);
  if (response.is_success()) cause = "the answer is not that of an S3 server";
  if (cause.ends_with('.')) cause.pop_back();
  if (response.status == 403 && connections_.signer().is_anonymous())
    cause += ", and no credentials were found";
  throw_error(code == "NoSuchKey" ? ErrorKind::kNotFound : ErrorKind::kStorage,
              formatted("cannot {} {}: {}{}", action, quote(url_of(key)), cause,
                        way_out_of(response, code, settings_)));
}

void Client::create(const Request& request, const std::string& mark, std::string replaced) {
  constexpr int kMostRivals = 16;
  bool is_conditional = takes_conditions_;
  for (int turn = 0;; ++turn) {
    Request sent = request;
    if (is_conditional && replaced.empty()) sent.headers["if-none-match"] = "*";
    if (is_conditional && !replaced.empty()) sent.headers["if-match"] = replaced;
    const Response response = send(sent);
    if (response.is_success()) break;
    const bool is_outdated = response.status == 412 || error_code_of(response) == "NoSuchKey";
    if (is_conditional && (response.status == 400 || response.status == 501)) {
      is_conditional = false;
      continue;
    }
    // One look will do where the retries have just been used up.
    const Request look{"HEAD", request.key};
    const Response found = response.status / 100 == 4 ? send(look) : connections_.exchange(look);
    if (found.is_success() && found.header(kMarkHeader) == mark) break;
    if (!is_conditional || !is_outdated || turn == kMostRivals)
      fail(response, "write", request.key);
    if (!found.is_success() && found.status != 404) fail(found, "write", request.key);
    // Some servers refuse even a condition that holds.
    const std::string now = found.is_success() ? found.header("etag") : "";
    is_conditional = std::exchange(replaced, now) != now || turn < 2;
  }
  if (!is_conditional) takes_conditions_ = false;
  abort_stranded();
}

void Client::abort_upload(Request request) noexcept {
  try {
    const Response response = send(request);
    if (response.is_success() || response.status == 404 || response.status == 403) return;
  } catch (const std::exception&) {  // NOLINT(*-empty-catch): such as a cancelled pause.
  }
  const std::scoped_lock lock(mutex_);
  stranded_.push_back(std::move(request));
}

void Client::abort_stranded() {
  std::unique_lock lock(mutex_);
  std::vector<Request> requests = std::exchange(stranded_, {});
  lock.unlock();
  for (Request& request : requests) abort_upload(std::move(request));
}

}  // namespace torchcairn::s3
