#include "torchcairn/value.h"

#include <bit>
#include <charconv>
#include <cmath>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string list_text(const Value& value) {
  const Value::List& list = value.as_list();
  std::vector<std::string> parts;
  for (size_t i = 0; i < list.size(); ++i) {
    if (value.is_dict() && i % 2 == 1) {
      parts.back() += ": " + list[i].to_string();
    } else {
      parts.push_back(list[i].to_string());
    }
  }
  const std::string inner = join(parts, ", ");
  if (value.is_dict() || value.type() == "set") return formatted("{{{}}}", inner);
  if (value.type().empty()) return formatted("[{}]", inner);
  return formatted("{}({})", value.type() == "tuple" ? "" : printable(value.type()), inner);
}

}  // namespace

// If memory runs out in the copy constructor of libstdc++'s variant, its destructor crashes.
Value::Value(const Value& other) : type_(other.type_) {
  std::visit([this](auto copy) { data_.emplace<decltype(copy)>(std::move(copy)); }, other.data_);
}

Value& Value::operator=(const Value& other) {
  if (this != &other) *this = Value(other);
  return *this;
}

// An integer past 64 signed bits is hexadecimal text of the type "int".
Value Value::of_unsigned(uint64_t number) {
  if (std::in_range<int64_t>(number)) return static_cast<int64_t>(number);
  std::string digits(16, '0');
  std::to_chars(digits.data(), digits.data() + digits.size(), number, 16);
  return Value("0x" + digits).with_type("int");
}

Value Value::list(List items) {
  Value value;
  value.data_ = std::move(items);
  return value;
}

Value Value::dict(Items items) {
  List flat;
  flat.reserve(2 * items.size());
  for (auto& [name, value] : items) {
    flat.emplace_back(std::move(name));
    flat.push_back(std::move(value));
  }
  return list(std::move(flat)).with_type("dict");
}

Value Value::with_type(std::string type) && {
  type_ = std::move(type);
  return std::move(*this);
}

template <typename T>
const T& Value::get(std::string_view wanted) const {
  if (const T* held = std::get_if<T>(&data_)) return *held;
  throw MismatchError(
      formatted("expected {}, but the value is {}", wanted, to_string().substr(0, 80)));
}

bool Value::as_bool() const { return get<bool>("a bool"); }
int64_t Value::as_int() const { return get<int64_t>("an integer"); }
const std::string& Value::as_string() const { return get<std::string>("a string"); }
const Value::List& Value::as_list() const { return get<List>("a list"); }

Value::List Value::into_list() && {
  as_list();
  return std::get<List>(std::move(data_));
}

double Value::as_double() const {
  return kind() == Kind::kInt ? static_cast<double>(as_int()) : get<double>("a number");
}

Value::Items Value::items() const {
  Items items;
  if (is_none()) return items;
  if (!is_dict()) throw MismatchError("expected a dict, but the value is " + to_string());
  const List& flat = as_list();
  for (size_t i = 0; i + 1 < flat.size(); i += 2) {
    items.emplace_back(flat[i].as_string(), flat[i + 1]);
  }
  return items;
}

const Value* Value::find(std::string_view name) const {
  if (!is_dict()) return nullptr;
  const List& flat = as_list();
  for (size_t i = 0; i + 1 < flat.size(); i += 2) {
    if (flat[i].kind() == Kind::kString && flat[i].as_string() == name) return &flat[i + 1];
  }
  return nullptr;
}

const Value& Value::operator[](std::string_view name) const {
  if (const Value* found = find(name)) return *found;
  throw NotFoundError(formatted("there is no {} in {}", quote(name), to_string().substr(0, 200)));
}

std::string Value::to_string() const {
  switch (kind()) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return as_bool() ? "True" : "False";
    case Kind::kInt:
      return std::to_string(as_int());
    case Kind::kDouble: {
      const std::string text = formatted("{}", as_double());
      return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
    }
    case Kind::kString:
      if (type_.empty() || type_ == "bytes") return (type_.empty() ? "" : "b") + quote(as_string());
      return formatted("{}({})", printable(type_), quote(as_string()));
    case Kind::kList:
      break;
  }
  return list_text(*this);
}

bool Value::operator==(const Value& other) const {
  if (kind() != other.kind() || type_ != other.type_) return false;
  if (kind() != Kind::kDouble) return data_ == other.data_;
  const double a = as_double();
  const double b = other.as_double();
  return std::bit_cast<uint64_t>(a) == std::bit_cast<uint64_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

}  // namespace torchcairn
