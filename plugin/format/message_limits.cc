#include "format/message_limits.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr size_t kDeepestMessage = 100;  // Protobuf's own limit.
constexpr size_t kMostOutlinedFields = 8;

void expect_at_most(size_t count, size_t most, std::string_view plural) {
  if (count > most) throw CorruptionError(formatted("it has more than {} {}", most, plural));
}

void expect_well_formed(bool well_formed) {
  if (!well_formed) throw CorruptionError("it is not a valid protobuf message");
}

// A varint ends with a byte whose top bit is clear.
size_t count_varints(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return static_cast<uint8_t>(byte) < 0x80; });
}

// Skips a field, and returns its bytes if it has a length.
std::optional<std::string_view> skip_field(google::protobuf::io::CodedInputStream& in, uint32_t tag,
                                           std::string_view bytes) {
  if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
    expect_well_formed(WireFormatLite::SkipField(&in, tag));
    return std::nullopt;
  }
  int size = 0;
  expect_well_formed(in.ReadVarintSizeAsInt(&size) && in.Skip(size));
  return bytes.substr(in.CurrentPosition() - size, size);
}

void count_fields(std::string_view bytes, const MessageShape& outline, size_t depth,
                  size_t& total) {
  expect_at_most(depth, kDeepestMessage, "levels of nesting");
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                            static_cast<int>(bytes.size()));
  std::array<size_t, kMostOutlinedFields> counts{};
  while (in.CurrentPosition() < std::ssize(bytes)) {
    const uint32_t tag = in.ReadTag();
    const std::optional<std::string_view> contents = skip_field(in, tag, bytes);
    const auto field = std::ranges::find(outline.fields, WireFormatLite::GetTagFieldNumber(tag),
                                         &MessageShape::Field::number);
    size_t items = 1;
    if (field != outline.fields.end()) {
      if (contents && field->message == nullptr) items = count_varints(*contents);
      expect_at_most(counts.at(field - outline.fields.begin()) += items, field->most,
                     field->plural);
      if (contents && field->message != nullptr)
        count_fields(*contents, *field->message, depth + 1, total);
    }
    expect_at_most(total += items, kMaxFields, "fields");
  }
}

}  // namespace

void check_message_limits(std::string_view bytes, const MessageShape& outline) {
  expect_at_most(bytes.size(), kMaxSectionBytes, "bytes");
  size_t total = 0;
  count_fields(bytes, outline, 0, total);
}

}  // namespace torchcairn
