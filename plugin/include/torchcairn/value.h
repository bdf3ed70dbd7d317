#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "torchcairn/export.h"

namespace torchcairn {

// A plain value, as Python has them. A copy is deep.
//
// It is one of a few kinds, plus an optional type that says how to read it: Python's (1, 2) is
// the list [1, 2] of type "tuple", and a dict is the list of its keys and values in turn, of type
// "dict". docs/internals/format.md lists the types.
class TORCHCAIRN_API Value {
 public:
  enum class Kind : uint8_t { kNone, kBool, kInt, kDouble, kString, kList };
  using List = std::vector<Value>;
  using Items = std::vector<std::pair<std::string, Value>>;

  Value() = default;
  Value(const Value& other);
  Value(Value&& other) noexcept = default;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept = default;
  ~Value() = default;

  Value(std::same_as<bool> auto flag) : data_(flag) {}
  Value(std::signed_integral auto number) : data_(static_cast<int64_t>(number)) {}
  template <std::unsigned_integral Int>
    requires(!std::same_as<Int, bool>)
  Value(Int number) : Value(of_unsigned(number)) {}
  Value(std::floating_point auto number) : data_(static_cast<double>(number)) {}
  Value(std::string text) : data_(std::move(text)) {}
  Value(std::string_view text) : data_(std::string(text)) {}
  Value(const char* text) : data_(std::string(text)) {}

  static Value list(List items);
  template <typename Range>
  static Value list_of(const Range& items) {
    return list(List(items.begin(), items.end()));
  }
  static Value tuple(List items) { return list(std::move(items)).with_type("tuple"); }
  static Value bytes(std::string data) { return Value(std::move(data)).with_type("bytes"); }
  static Value dict(Items items);
  Value with_type(std::string type) &&;

  Kind kind() const { return static_cast<Kind>(data_.index()); }
  const std::string& type() const { return type_; }
  bool is_none() const { return kind() == Kind::kNone; }
  bool is_dict() const { return kind() == Kind::kList && type_ == "dict"; }

  // Each throws MismatchError for a value of another kind. An integer reads as a double too.
  bool as_bool() const;
  int64_t as_int() const;
  double as_double() const;
  const std::string& as_string() const;
  const List& as_list() const;
  List into_list() &&;
  // A dict's entries; none for None. The keys must be strings.
  Items items() const;

  // A dict's entry, or null.
  const Value* find(std::string_view name) const;
  // A dict's entry. Throws NotFoundError.
  const Value& operator[](std::string_view name) const;

  // As Python would print it.
  std::string to_string() const;

  // Exact: NaN equals NaN, and 0.0 differs from -0.0.
  bool operator==(const Value& other) const;

 private:
  static Value of_unsigned(uint64_t number);

  template <typename T>
  const T& get(std::string_view wanted) const;

  std::variant<std::monostate, bool, int64_t, double, std::string, List> data_;
  std::string type_;
};

}  // namespace torchcairn
