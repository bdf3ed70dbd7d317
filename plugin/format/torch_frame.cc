#include "format/torch_frame.h"

#include <zlib.h>

#include <charconv>

#include "base/limits.h"
#include "base/text.h"
#include "format/codec.h"
#include "format/little_endian.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr size_t kRecordAlignment = 64;  // As torch.load expects for mmap=True.
constexpr uint16_t kZip64Version = 45;
constexpr uint16_t kHasDescriptor = 8;
constexpr uint16_t kFirstOfJanuary1980 = 0x21;
constexpr uint16_t kZip64Field = 1;
constexpr uint16_t kPaddingField = 0x4246;
constexpr uint32_t kSeeZip64Field = UINT32_MAX;

// The summary follows in hexadecimal, since other bytes could pass for the archive's end mark.
constexpr std::string_view kCommentStart = "torchcairn summary ";
constexpr size_t kLongestComment = 16 * kKiB;

std::string zip_fields(auto... numbers) {
  std::string bytes;
  (append_fixed(bytes, numbers), ...);
  return bytes;
}

// What both headers of a record say, from the version that can read it to the size of its name.
std::string common_fields(uint32_t crc, const std::string& name) {
  return zip_fields(kZip64Version, kHasDescriptor, uint16_t{0}, uint16_t{0}, kFirstOfJanuary1980,
                    crc, kSeeZip64Field, kSeeZip64Field, static_cast<uint16_t>(name.size()));
}

std::string comment_for(const Summary& summary) {
  std::string comment(kCommentStart);
  for (const char byte : encode(summary))
    comment += formatted("{:02x}", static_cast<unsigned char>(byte));
  return comment;
}

}  // namespace

uint32_t extend_crc(uint32_t crc, Bytes bytes) {
  return bytes.empty() ? crc
                       : crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

std::string TorchFrame::begin_record(std::string_view name, uint64_t size) {
  constexpr size_t kFixedBytes = 30;
  constexpr size_t kFieldBytes = 24;
  const Record& record = records_.emplace_back(formatted("archive/{}", name), size_, size);
  const size_t unpadded = kFixedBytes + record.name.size() + kFieldBytes;
  const auto padding = static_cast<uint16_t>(-(size_ + unpadded) % kRecordAlignment);
  size_ += unpadded + padding + size;
  return "PK\3\4" + common_fields(0, record.name) +
         zip_fields(static_cast<uint16_t>(kFieldBytes + padding)) + record.name +
         zip_fields(kZip64Field, uint16_t{16}, size, size, kPaddingField, padding) +
         std::string(padding, 'Z');
}

std::string TorchFrame::end_record(uint32_t crc) {
  Record& record = records_.back();
  record.crc = crc;
  std::string descriptor = "PK\7\10" + zip_fields(crc, record.size, record.size);
  size_ += descriptor.size();
  return descriptor;
}

std::string TorchFrame::whole_record(std::string_view name, std::string_view contents) {
  std::string bytes = begin_record(name, contents.size()).append(contents);
  return bytes += end_record(extend_crc(0, bytes_of(contents)));
}

std::pair<std::string, std::string> TorchFrame::begin(std::string_view pickle) {
  std::string header = whole_record("version", "3\n");
  header += whole_record("byteorder", "little");
  return {std::move(header), whole_record("data.pkl", pickle)};
}

std::string TorchFrame::begin_storage(uint64_t size) {
  return begin_record(formatted("data/{}", storages_++), size);
}

std::string TorchFrame::finish(Summary summary) {
  std::string directory;
  for (const Record& record : records_) {
    directory += "PK\1\2" + zip_fields(kZip64Version) + common_fields(record.crc, record.name) +
                 zip_fields(uint16_t{28}, uint16_t{0}, uint16_t{0}, uint16_t{0}, uint32_t{0},
                            kSeeZip64Field) +
                 record.name +
                 zip_fields(kZip64Field, uint16_t{24}, record.size, record.size, record.offset);
  }
  if (comment_for(summary).size() > kLongestComment) summary.metadata = {};
  const std::string comment = comment_for(summary);
  const uint64_t count = records_.size();
  const uint64_t size = directory.size();
  return directory + "PK\6\6" +
         zip_fields(uint64_t{44}, kZip64Version, kZip64Version, uint32_t{0}, uint32_t{0}, count,
                    count, size, size_) +
         "PK\6\7" + zip_fields(uint32_t{0}, size_ + size, uint32_t{1}) + "PK\5\6" +
         zip_fields(uint32_t{0}, uint16_t{UINT16_MAX}, uint16_t{UINT16_MAX}, kSeeZip64Field,
                    kSeeZip64Field, static_cast<uint16_t>(comment.size())) +
         comment;
}

std::optional<Summary> summary_of_torch_file(const Location& file) {
  try {
    const std::unique_ptr<ReadableFile> opened = file.open();
    const uint64_t size = std::min<uint64_t>(opened->size(), kLongestComment);
    const std::string tail = read_range(*opened, opened->size() - size, size);
    const size_t start = tail.rfind(kCommentStart);
    if (start == std::string::npos) return std::nullopt;
    std::string bytes;
    for (size_t at = start + kCommentStart.size(); at + 2 <= tail.size(); at += 2) {
      uint8_t byte = 0;
      const char* const end = tail.data() + at + 2;
      if (std::from_chars(end - 2, end, byte, 16).ptr != end) return std::nullopt;
      bytes += static_cast<char>(byte);
    }
    Summary summary;
    decode(bytes, summary);
    return summary;
  } catch (const NotFoundError&) {
    return std::nullopt;
  } catch (const CorruptionError&) {
    return std::nullopt;
  }
}

}  // namespace torchcairn
