#include "interop/archives/zip.h"

#include <zlib.h>

#include <algorithm>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "torchcairn/errors.h"

namespace torchcairn::zip {
namespace {

constexpr std::string_view kEntryMark = "PK\1\2";
constexpr std::string_view kEndMark = "PK\5\6";
constexpr std::string_view kEnd64Mark = "PK\6\6";
constexpr std::string_view kLocatorMark = "PK\6\7";
constexpr size_t kRecordSize = 30;
constexpr size_t kEntrySize = 46;
constexpr size_t kEndSize = 22;
constexpr size_t kEnd64Size = 56;
constexpr size_t kLocatorSize = 20;

void expect_in_directory(bool holds) {
  if (!holds) throw CorruptionError("its list of records is not valid");
}

void check_within(const ReadableFile& file, uint64_t offset, uint64_t size) {
  if (offset > file.size() || size > file.size() - offset) throw CorruptionError("it is cut short");
}

std::string text_at(const ReadableFile& file, uint64_t offset, uint64_t size) {
  check_within(file, offset, size);
  std::string text(size, '\0');
  read_exactly(file, offset, std::as_writable_bytes(std::span(text)));
  return text;
}

struct Directory {
  uint64_t count;
  uint64_t size;
  uint64_t offset;
};

// The directory's offset counts from `start`, as all offsets in an archive do.
Directory find_directory(const ReadableFile& file, uint64_t start, uint64_t length) {
  // A comment may follow the end mark, though PyTorch writes none.
  for (const size_t comment : {0, UINT16_MAX}) {
    const uint64_t size = std::min<uint64_t>(length, kLocatorSize + kEndSize + comment);
    const std::string tail = text_at(file, start + length - size, size);
    const size_t end = size < kEndSize ? std::string::npos : tail.rfind(kEndMark, size - kEndSize);
    if (end == std::string::npos) continue;
    if (end < kLocatorSize || tail.substr(end - kLocatorSize, 4) != kLocatorMark) {
      return {read_fixed<uint16_t>(tail, end + 10), read_fixed<uint32_t>(tail, end + 12),
              read_fixed<uint32_t>(tail, end + 16)};
    }
    const std::string wide =
        text_at(file, start + read_fixed<uint64_t>(tail, end - kLocatorSize + 8), kEnd64Size);
    expect_in_directory(wide.starts_with(kEnd64Mark));
    return {read_fixed<uint64_t>(wide, 32), read_fixed<uint64_t>(wide, 40),
            read_fixed<uint64_t>(wide, 48)};
  }
  throw CorruptionError("it is cut short, for the list of records at its end is missing");
}

// Numbers that do not fit 32 bits are in the extra field numbered 1.
void take_wide_numbers(Record& record, std::string_view extras) {
  while (extras.size() >= 4) {
    std::string_view field = extras.substr(4, read_fixed<uint16_t>(extras, 2));
    const bool is_wide = read_fixed<uint16_t>(extras, 0) == 1;
    extras.remove_prefix(4 + field.size());
    for (uint64_t* number : {&record.size, &record.stored_size, &record.offset}) {
      if (!is_wide || *number != UINT32_MAX) continue;
      expect_in_directory(field.size() >= 8);
      *number = read_fixed<uint64_t>(field, 0);
      field.remove_prefix(8);
    }
  }
}

Record take_entry(std::string_view& rest) {
  expect_in_directory(rest.size() >= kEntrySize && rest.starts_with(kEntryMark));
  const size_t name_size = read_fixed<uint16_t>(rest, 28);
  const size_t extras_size = read_fixed<uint16_t>(rest, 30);
  const size_t size = kEntrySize + name_size + extras_size + read_fixed<uint16_t>(rest, 32);
  expect_in_directory(size <= rest.size());
  Record record{.name = std::string(rest.substr(kEntrySize, name_size)),
                .is_compressed = read_fixed<uint16_t>(rest, 10) != 0,
                .crc = read_fixed<uint32_t>(rest, 16),
                .size = read_fixed<uint32_t>(rest, 24),
                .stored_size = read_fixed<uint32_t>(rest, 20),
                .offset = read_fixed<uint32_t>(rest, 42)};
  take_wide_numbers(record, rest.substr(kEntrySize + name_size, extras_size));
  rest.remove_prefix(size);
  return record;
}

// No checksum covers the directory, but each record repeats its name.
uint64_t data_offset(const ReadableFile& file, const Record& record) {
  if (!record.has_header) return record.offset;
  const std::string header = text_at(file, record.offset, kRecordSize + record.name.size());
  if (!header.starts_with(kMagic) || !header.ends_with(record.name) ||
      read_fixed<uint16_t>(header, 26) != record.name.size()) {
    throw CorruptionError(formatted("the record {} is not where it is listed", quote(record.name)));
  }
  const uint64_t start = record.offset + header.size() + read_fixed<uint16_t>(header, 28);
  check_within(file, start, record.stored_size);
  return start;
}

class Inflater {
 public:
  Inflater() {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw CheckpointError("cannot set up zlib");
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  // Gives up at damage, which the caller's checks then notice.
  void add(MutableBytes packed, const std::function<void(Bytes)>& take) {
    stream_.next_in = reinterpret_cast<Bytef*>(packed.data());
    stream_.avail_in = packed.size();
    for (int status = Z_OK; status == Z_OK;) {
      stream_.next_out = reinterpret_cast<Bytef*>(out_.data());
      stream_.avail_out = out_.size();
      status = inflate(&stream_, Z_NO_FLUSH);
      take(Bytes(out_).first(out_.size() - stream_.avail_out));
    }
  }

 private:
  z_stream stream_{};
  std::vector<std::byte> out_ = std::vector<std::byte>(64 * kKiB);
};

}  // namespace

void read_exactly(const ReadableFile& file, uint64_t offset, MutableBytes out) {
  if (!out.empty() && file.read(offset, {&out, 1}) != out.size())
    throw CorruptionError("it is cut short");
}

std::vector<Record> read_directory(const ReadableFile& file, uint64_t offset, uint64_t size) {
  const Directory directory = find_directory(file, offset, size);
  expect_in_directory(directory.size <= kMaxSectionBytes);
  const std::string entries = text_at(file, offset + directory.offset, directory.size);
  std::vector<Record> records;
  for (std::string_view rest = entries; !rest.empty();) {
    Record& record = records.emplace_back(take_entry(rest));
    record.offset += offset;
    check_within(file, record.offset, record.stored_size);
    expect_in_directory(record.is_compressed || record.size == record.stored_size);
  }
  expect_in_directory(records.size() == directory.count);
  return records;
}

uint64_t stream_record(const ReadableFile& file, const Record& record, size_t window,
                       const std::function<void(Bytes)>& take) {
  const auto damage = [&] {
    return CorruptionError(formatted("the record {} fails its checksum", quote(record.name)));
  };
  uLong crc = 0;
  uint64_t size = 0;
  const auto add = [&](Bytes part) {
    throw_if_cancelled();
    size += part.size();
    if (size > record.size) throw damage();
    if (record.crc != 0)
      crc = crc32_z(crc, reinterpret_cast<const Bytef*>(part.data()), part.size());
    if (take) take(part);
  };

  const uint64_t start = data_offset(file, record);
  if (!take && record.crc == 0 && !record.is_compressed) return start;
  const auto inflater = record.is_compressed ? std::make_unique<Inflater>() : nullptr;
  std::vector<std::byte> buffer(std::min<uint64_t>({window, record.stored_size, 16 * kMiB}));
  for (uint64_t done = 0; done < record.stored_size; done += buffer.size()) {
    const MutableBytes part(buffer.data(),
                            std::min<uint64_t>(buffer.size(), record.stored_size - done));
    read_exactly(file, start + done, part);
    inflater ? inflater->add(part, add) : add(part);
  }
  if (size != record.size || crc != record.crc) throw damage();
  return start;
}

std::string start_of(const ReadableFile& file, const Record& record, size_t size) {
  // Deflating takes at most two bytes for one, after its tables.
  const uint64_t enough = record.is_compressed ? 2 * size + kKiB : size;
  std::string stored =
      text_at(file, data_offset(file, record), std::min(record.stored_size, enough));
  if (!record.is_compressed) return stored;
  std::string start;
  Inflater().add(std::as_writable_bytes(std::span(stored)), [&](Bytes part) {
    start.append(reinterpret_cast<const char*>(part.data()),
                 std::min(part.size(), size - start.size()));
  });
  return start;
}

}  // namespace torchcairn::zip
