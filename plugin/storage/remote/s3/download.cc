#include "storage/remote/s3/download.h"

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

constexpr uint64_t kStartSize = 64 * kKiB;

Headers range_of(uint64_t offset, uint64_t size) {
  return {{"range", formatted("bytes={}-{}", offset, offset + size - 1)}};
}

class Download final : public ReadableFile {
 public:
  Download(std::shared_ptr<Client> client, std::string key)
      : client_(std::move(client)), key_(std::move(key)) {
    Response response = client_->send({"GET", key_, "", range_of(0, kStartSize)});
    if (response.status == 416) return;  // It is empty.
    if (!response.is_success()) client_->fail(response, "open", key_);
    const std::string range = response.header("content-range");
    size_ = parse_int(split(range, '/').back()).value_or(std::ssize(response.body));
    etag_ = response.header("etag");
    if (etag_.empty() && range.empty()) client_->fail(response, "open", key_);
    start_ = std::move(response.body);
  }

  uint64_t size() const override { return size_; }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    uint64_t wanted = 0;
    for (const MutableBytes part : parts) wanted += part.size();
    wanted = std::min(wanted, size_ - std::min(offset, size_));
    if (wanted == 0) return 0;
    if (offset + wanted > start_.size()) return fetch(offset, wanted, parts);
    for (const MutableBytes part : parts)
      offset += start_.copy(reinterpret_cast<char*>(part.data()), part.size(), offset);
    return wanted;
  }

 private:
  uint64_t fetch(uint64_t offset, uint64_t size, std::span<const MutableBytes> parts) const {
    const Response response = client_->send({"GET", key_, "", range_of(offset, size), {}, parts});
    if (response.status == 416 || (response.is_success() && response.header("etag") != etag_)) {
      throw ReplacedError(quote(client_->url_of(key_)) +
                          " was replaced while it was being read. Open it again");
    }
    const bool is_from_offset =
        offset == 0 || response.header("content-range").starts_with(formatted("bytes {}-", offset));
    if (!response.is_success() || !is_from_offset || response.received != size)
      client_->fail(response, "read", key_);
    return size;
  }

  std::shared_ptr<Client> client_;
  std::string key_;
  uint64_t size_ = 0;
  std::string etag_;
  std::string start_;
};

}  // namespace

std::unique_ptr<ReadableFile> start_download(std::shared_ptr<Client> client, std::string key) {
  return std::make_unique<Download>(std::move(client), std::move(key));
}

}  // namespace torchcairn::s3
