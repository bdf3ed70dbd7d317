#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "storage/remote/s3/transfers.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

constexpr uint64_t kStartSize = 64 * kKiB;

Headers range_of(uint64_t offset, uint64_t size) {
  return {{"range", formatted("bytes={}-{}", offset, offset + size - 1)}};
}

uint64_t total_size(std::span<const MutableBytes> parts) {
  uint64_t size = 0;
  for (const MutableBytes part : parts) size += part.size();
  return size;
}

class Download final : public ReadableFile {
 public:
  Download(std::shared_ptr<Client> client, std::string key)
      : client_(std::move(client)), key_(std::move(key)) {
    Response response = client_->send({"GET", key_, "", range_of(0, kStartSize)});
    if (response.status == 416) return;  // The object is empty.
    if (!response.is_success()) client_->fail(response, "open", key_);
    const std::string range = response.header("content-range");
    size_ = parse_int(split(range, '/').back()).value_or(std::ssize(response.body));
    etag_ = response.header("etag");
    if (etag_.empty() && range.empty()) client_->fail(response, "open", key_);
    start_ = std::move(response.body);
  }

  uint64_t size() const override { return size_; }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    const uint64_t wanted = std::min(total_size(parts), size_ - std::min(offset, size_));
    if (wanted == 0) return 0;
    if (offset + wanted > start_.size()) return fetch(offset, wanted, parts);
    for (const MutableBytes part : parts)
      offset += start_.copy(reinterpret_cast<char*>(part.data()), part.size(), offset);
    return wanted;
  }

  std::unique_ptr<ReadableFile> in_order(uint64_t offset, uint64_t size) const override;

  Request request_for(uint64_t offset, uint64_t size) const {
    return {"GET", key_, "", range_of(offset, size)};
  }
  bool is_from(uint64_t offset, const Response& response) const {
    return response.is_success() && response.header("etag") == etag_ &&
           (offset == 0 ||
            response.header("content-range").starts_with(formatted("bytes {}-", offset)));
  }

 private:
  uint64_t fetch(uint64_t offset, uint64_t size, std::span<const MutableBytes> parts) const {
    Request request = request_for(offset, size);
    request.into = parts;
    const Response response = client_->send(request);
    if (response.status == 416 || (response.is_success() && response.header("etag") != etag_)) {
      throw ReplacedError(quote(client_->url_of(key_)) +
                          " was replaced while it was being read. Open it again");
    }
    if (!is_from(offset, response) || response.received != size)
      client_->fail(response, "read", key_);
    return size;
  }

  std::shared_ptr<Client> client_;
  std::string key_;
  uint64_t size_ = 0;
  std::string etag_;
  std::string start_;
};

// Serves reads that follow each other from one request. Any other read, and one that goes wrong, is
// made as usual, with its retries and its errors.
class Stretch final : public ReadableFile {
 public:
  Stretch(Client& client, const Download& file, uint64_t end)
      : client_(client), file_(file), end_(std::min(end, file.size())) {}

  uint64_t size() const override { return file_.size(); }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    const uint64_t size = total_size(parts);
    if (offset != next_ || offset + size > end_) exchange_.reset();
    if (!exchange_ && size > 0 && offset + size < end_)
      exchange_ = client_.start(file_.request_for(begin_ = offset, end_ - offset));
    if (!exchange_ || size == 0) return file_.read(offset, parts);
    next_ = offset + size;
    const Response response = next_ == end_ ? exchange_->finish(parts) : exchange_->receive(parts);
    const bool has_all = file_.is_from(begin_, response) && begin_ + response.received == next_;
    if (!has_all || next_ == end_) exchange_.reset();
    return has_all ? size : file_.read(offset, parts);
  }

 private:
  Client& client_;
  const Download& file_;
  uint64_t end_;
  mutable std::unique_ptr<Exchange> exchange_;
  mutable uint64_t begin_ = 0;
  mutable uint64_t next_ = 0;
};

std::unique_ptr<ReadableFile> Download::in_order(uint64_t offset, uint64_t size) const {
  return std::make_unique<Stretch>(*client_, *this, offset + size);
}

}  // namespace

std::unique_ptr<ReadableFile> start_download(std::shared_ptr<Client> client, std::string key) {
  return std::make_unique<Download>(std::move(client), std::move(key));
}

}  // namespace torchcairn::s3
