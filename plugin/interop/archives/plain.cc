#include "interop/archives/plain.h"

#include <algorithm>

#include "base/text.h"
#include "interop/archives/numpy.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;

// As Python's hex() writes it.
Value long_value(std::string_view bytes) {
  const bool is_negative = static_cast<int8_t>(bytes.back()) < 0;
  std::string digits;
  unsigned carry = 1;
  for (const char stored : bytes) {
    unsigned byte = static_cast<uint8_t>(stored);
    if (is_negative) {
      byte = (byte ^ 0xFFU) + carry;
      carry = byte >> 8U;
    }
    for (const unsigned digit : {byte, byte >> 4U}) digits += "0123456789abcdef"[digit & 15U];
  }
  digits.resize(std::max<size_t>(digits.find_last_not_of('0') + 1, 1));
  std::ranges::reverse(digits);
  return Value((is_negative ? "-0x" : "0x") + digits).with_type("int");
}

std::optional<Value> dtype_value(const Item& global) {
  const bool is_quantized = global.text.starts_with("qint") || global.text.starts_with("quint");
  if (global.module != "torch" || !(is_quantized || dtype_named(global.text))) return std::nullopt;
  return Value(global.text).with_type("torch.dtype");
}

// A path from Windows gets this system's separator.
Value path_value(Contents& contents, const Item& path) {
  std::string text;
  for (const Item* part : path.arguments->parts) {
    contents.spend(part->text.size() + 1);
    std::string segment(part->as(Kind::kString).text);
    if (path.text.ends_with("WindowsPath")) std::ranges::replace(segment, '\\', '/');
    if (segment.starts_with('/')) text.clear();
    text += (text.empty() || text.ends_with('/') ? "" : "/") + segment;
  }
  return Value(text.empty() ? "." : text)
      .with_type(path.text.starts_with("Pure") ? "pure path" : "path");
}

// Dates and times without a zone, whose one argument has their fields as big-endian bytes.
std::optional<Value> calendar_value(const Item& item) {
  const std::string fields = item.argument(0).bytes().value_or("");
  const auto field = [&](size_t first, size_t count) {
    int64_t number = 0;
    for (const char byte : fields.substr(first, count))
      number = number * 256 + static_cast<uint8_t>(byte);
    return number;
  };
  const bool has_clock = item.text == "datetime";
  if (item.arguments->parts.size() != 1 || fields.size() != (has_clock ? 10 : 4))
    return std::nullopt;
  std::string text = formatted("{:04}-{:02}-{:02}", field(0, 2), field(2, 1) % 128, field(3, 1));
  if (!has_clock) return Value(text).with_type("date");
  text += formatted("T{:02}:{:02}:{:02}", field(4, 1), field(5, 1), field(6, 1));
  if (field(7, 3) != 0) text += formatted(".{:06}", field(7, 3));
  return Value::list({text, field(2, 1) / 128, {}}).with_type("datetime");
}

class PlainReader {
 public:
  explicit PlainReader(Contents& contents) : contents_(contents) {}

  std::optional<Value> read(const Item& item) {
    contents_.spend(sizeof(Value) + item.text.size());
    switch (item.kind) {
      case Kind::kNone:
        return Value();
      case Kind::kBool:
        return item.number != 0;
      case Kind::kInt:
        return item.number;
      case Kind::kLongInt:
        return long_value(item.text);
      case Kind::kDouble:
        return item.real;
      case Kind::kString:
        return item.text;
      case Kind::kBytes:
        return Value::bytes(std::string(item.text));
      case Kind::kList:
        return list(item.parts, "");
      case Kind::kTuple:
        return list(item.parts, "tuple");
      case Kind::kDict:
        return list(item.parts, "dict");
      case Kind::kGlobal:
        return dtype_value(item);
      case Kind::kObject:
        return object(item);
      case Kind::kStorage:
        break;
    }
    return std::nullopt;
  }

 private:
  std::optional<Value> list(const std::vector<const Item*>& parts, std::string type) {
    constexpr size_t kDeepest = 12;  // The limit also ends a cycle.
    if (depth_ == kDeepest) return std::nullopt;
    ++depth_;
    Value::List values;
    for (const Item* part : parts) {
      std::optional<Value> value = read(*part);
      if (!value) return std::nullopt;
      values.push_back(std::move(*value));
    }
    --depth_;
    if (type.ends_with("set")) sort_as_printed(values);
    return Value::list(std::move(values)).with_type(std::move(type));
  }

  static void sort_as_printed(Value::List& values) {
    std::multimap<std::string, Value> sorted;
    for (Value& value : values) sorted.emplace(value.to_string(), std::move(value));
    std::ranges::move(sorted | std::views::values, values.begin());
  }

  std::optional<Value> object(const Item& item) {
    static const std::map<std::string, std::string> kByArguments = {
        {"builtins.complex", "complex"},
        {"builtins.range", "range"},
        {"builtins.xrange", "range"},
        {"datetime.timedelta", "timedelta"}};
    const std::string name = item.global_name();
    if (const auto type = kByArguments.find(name); type != kByArguments.end())
      return list(item.arguments->parts, type->second);
    if (item.is_mapping())
      return item.state == nullptr ? list(item.entries(), "dict") : std::nullopt;
    if (name == "builtins.set" || name == "builtins.frozenset")
      return list(item.parts.empty() ? item.argument(0).parts : item.parts, std::string(item.text));
    if (name == "torch.Size") return list(item.argument(0).parts, name);
    if (name == "torch.device") return device(item);
    if (name == "decimal.Decimal") return text(item.argument(0), "decimal");
    if (name == "datetime.date" || name == "datetime.datetime") return calendar_value(item);
    if ((item.module == "pathlib" || item.module == "pathlib._local") && name.ends_with("Path"))
      return path_value(contents_, item);
    if (std::optional<std::string> data = item.bytes()) {
      contents_.spend(data->size());
      Value bytes = Value::bytes(std::move(*data));
      return item.text == "bytearray" ? Value::list({bytes}).with_type("bytearray") : bytes;
    }
    return numpy_value(contents_, item);
  }

  Value text(const Item& item, std::string type) {
    contents_.spend(item.text.size());
    return Value(item.as(Kind::kString).text).with_type(std::move(type));
  }

  Value device(const Item& item) {
    Value type = text(item.argument(0), "torch.device");
    if (item.arguments->parts.size() == 1) return type;
    return Value(formatted("{}:{}", type.as_string(), item.argument(1).as(Kind::kInt).number))
        .with_type(type.type());
  }

  Contents& contents_;
  size_t depth_ = 0;
};

}  // namespace

std::optional<Value> plain_value(Contents& contents, const Item& item) {
  return PlainReader(contents).read(item);
}

}  // namespace torchcairn::archives
