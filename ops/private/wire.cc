#include "private/wire.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "torchcairn/errors.h"

namespace torchcairn::ops {
namespace {

void write_text(std::string& out, char tag, std::string_view text) {
  out += tag;
  append_fixed<uint64_t>(out, text.size());
  out += text;
}

void write(std::string& out, const Value& value);

void write_list(std::string& out, const Value::List& items) {
  const auto all_are = [&](Value::Kind kind) {
    return !items.empty() && std::ranges::all_of(items, [&](const Value& item) {
      return item.kind() == kind && item.type().empty() &&
             (kind != Value::Kind::kString || item.as_string().find('\0') == std::string::npos);
    });
  };
  if (all_are(Value::Kind::kString)) {
    std::string joined;
    for (const Value& item : items) (joined += item.as_string()) += '\0';
    joined.pop_back();
    write_text(out, 'S', joined);
    return;
  }
  const bool integers = all_are(Value::Kind::kInt);
  out += integers ? 'I' : 'l';
  append_fixed<uint64_t>(out, items.size());
  for (const Value& item : items) {
    if (integers) {
      append_fixed(out, item.as_int());
    } else {
      write(out, item);
    }
  }
}

void write(std::string& out, const Value& value) {
  if (!value.type().empty()) write_text(out, 't', value.type());
  switch (value.kind()) {
    case Value::Kind::kNone:
      out += 'N';
      break;
    case Value::Kind::kBool:
      out += value.as_bool() ? 'T' : 'F';
      break;
    case Value::Kind::kInt:
      append_fixed(out += 'i', value.as_int());
      break;
    case Value::Kind::kDouble:
      append_fixed(out += 'd', value.as_double());
      break;
    case Value::Kind::kString:
      write_text(out, 's', value.as_string());
      break;
    case Value::Kind::kList:
      write_list(out, value.as_list());
      break;
  }
}

class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  Value read(size_t depth) {
    if (depth > 4 * kMaxValueDepth) throw UnsupportedError("a plain value nests too deeply");
    switch (const char tag = take(1)[0]) {
      case 'N':
        return {};
      case 'T':
      case 'F':
        return tag == 'T';
      case 'i':
        return number<int64_t>();
      case 'd':
        return number<double>();
      case 's':
        return text();
      case 'S':
        return Value::list_of(split(text(), '\0'));
      case 'I':
        return list([&] { return number<int64_t>(); });
      case 'D':
        return list([&] { return number<double>(); });
      case 'P':
        return pairs(depth);
      case 'l':
        return list([&] { return read(depth + 1); });
      case 't': {
        std::string type(text());
        return read(depth + 1).with_type(std::move(type));
      }
      default:
        fail();
    }
  }

 private:
  [[noreturn]] static void fail() {
    throw InvalidArgumentError("the bytes are not a value as the Python package writes it");
  }

  std::string_view take(size_t size) {
    if (size > rest_.size()) fail();
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <typename Number>
  Number number() {
    return read_fixed<Number>(take(sizeof(Number)), 0);
  }

  std::string_view text() { return take(number<uint64_t>()); }

  Value list(const auto& read_item) {
    const auto count = number<uint64_t>();
    Value::List items;
    items.reserve(std::min<uint64_t>(count, rest_.size()));
    while (items.size() < count) items.emplace_back(read_item());
    return Value::list(std::move(items));
  }

  Value pairs(size_t depth) {
    const auto count = number<uint64_t>();
    const std::array halves = {read(depth + 1), read(depth + 1)};
    Value::List items;
    for (const Value& half : halves) {
      if (half.as_list().size() != count) fail();
    }
    items.reserve(2 * count);
    for (size_t i = 0; i < 2 * count; ++i) items.push_back(halves.at(i % 2).as_list()[i / 2]);
    return Value::list(std::move(items));
  }

  std::string_view rest_;
};

}  // namespace

at::Tensor to_wire(const Value& value) {
  std::string out;
  write(out, value);
  // Not through the dispatcher, where the caller's modes would see it.
  at::Tensor bytes = at::detail::empty_cpu({std::ssize(out)}, at::kByte);
  std::memcpy(bytes.mutable_data_ptr(), out.data(), out.size());
  return bytes;
}

Value from_wire(std::string_view bytes) { return WireReader(bytes).read(0); }

}  // namespace torchcairn::ops
