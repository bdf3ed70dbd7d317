#include <sys/mman.h>

#include <algorithm>

#include "base/text.h"
#include "storage/remote/s3/transfers.h"
#include "torchcairn/errors.h"

namespace torchcairn::s3 {
namespace {

// malloc would keep each thread's buffer after its upload.
std::shared_ptr<std::byte> part_buffer() {
  void* pages =
      mmap(nullptr, kPartSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(pages), [](std::byte* it) { munmap(it, kPartSize); }};
}

class Upload final : public WritableFile {
 public:
  Upload(std::shared_ptr<Client> client, std::string key)
      : client_(std::move(client)), key_(std::move(key)) {}
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  ~Upload() override {
    if (!upload_query_.empty()) client_->abort_upload({"DELETE", key_, upload_query_});
  }

  void append(std::span<const Bytes> parts) override {
    for (Bytes rest : parts) {
      while (!rest.empty()) {
        if (filled_ == kPartSize) send_part();
        const size_t count = std::min(rest.size(), kPartSize - filled_);
        std::copy_n(rest.data(), count, buffer_.get() + filled_);
        filled_ += count;
        rest = rest.subspan(count);
      }
    }
  }

  void finish() override {
    if (upload_query_.empty()) {
      Request put = with_buffer({"PUT", key_, "", headers_of_object()});
      return client_->create(put, mark_);
    }
    send_part();
    const std::string list =
        formatted("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", sent_parts_);
    client_->create({"POST", key_, upload_query_, {}, std::as_bytes(std::span(list))}, mark_,
                    replaced_);
    upload_query_.clear();
  }

 private:
  Headers headers_of_object() const {
    return {{"content-type", "application/octet-stream"}, {std::string(kMarkHeader), mark_}};
  }

  // With a checksum, the store refuses what the network has changed.
  Request with_buffer(Request request) const {
    request.body = {buffer_.get(), filled_};
    if (client_->settings().sends_checksums)
      request.headers["x-amz-checksum-crc32"] = crc32_of(request.body);
    return request;
  }

  void begin_parts() {
    // A store need not keep the parts of an upload whose condition fails.
    if (const Response found = client_->send({"HEAD", key_}); found.is_success())
      replaced_ = found.header("etag");
    Request request{"POST", key_, "uploads=", headers_of_object()};
    if (client_->settings().sends_checksums) request.headers["x-amz-checksum-algorithm"] = "CRC32";
    const Response response = client_->must(request, "write");
    const std::string id = Xml(response.body).text("UploadId");
    if (id.empty()) client_->fail(response, "write", key_);
    upload_query_ = "uploadId=" + url_parameter(id);
  }

  void send_part() {
    if (upload_query_.empty()) begin_parts();
    const std::string number = std::to_string(++part_count_);
    const Request request =
        with_buffer({"PUT", key_, formatted("partNumber={}&{}", number, upload_query_)});
    const Response response = client_->must(request, "write");
    // A server that knows no checksums repeats none, and would not expect them in the list.
    const std::string checksum = response.header("x-amz-checksum-crc32");
    sent_parts_ += formatted("<Part>{}{}{}</Part>", element("PartNumber", number),
                             element("ETag", response.header("etag")),
                             checksum.empty() ? "" : element("ChecksumCRC32", checksum));
    filled_ = 0;
  }

  std::shared_ptr<Client> client_;
  std::string key_;
  std::string mark_ = random_hex(16);
  std::shared_ptr<std::byte> buffer_ = part_buffer();
  size_t filled_ = 0;
  std::string upload_query_;  // While an upload in parts is open.
  std::string replaced_;
  size_t part_count_ = 0;
  std::string sent_parts_;
};

}  // namespace

std::unique_ptr<WritableFile> start_upload(std::shared_ptr<Client> client, std::string key) {
  return std::make_unique<Upload>(std::move(client), std::move(key));
}

}  // namespace torchcairn::s3
