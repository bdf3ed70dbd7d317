// The C++ types that are stored as values, and their conversions.
#pragma once

#include <concepts>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "torchcairn/errors.h"
#include "torchcairn/value.h"

namespace torchcairn {
namespace detail {

template <typename T>
constexpr bool kIsPlain =
    std::is_arithmetic_v<T> || std::same_as<T, std::string> || std::same_as<T, Value>;
template <>
inline constexpr bool kIsPlain<char> = false;  // A char* is text, not a variable.
template <>
inline constexpr bool kIsPlain<long double> = false;
template <typename T>
constexpr bool kIsPlain<std::optional<T>> = kIsPlain<T>;
template <typename T>
constexpr bool kIsPlain<std::vector<T>> = kIsPlain<T>;
template <typename T>
constexpr bool kIsPlain<std::map<std::string, T>> = kIsPlain<T>;

TORCHCAIRN_API uint64_t to_unsigned(const Value& value, uint64_t max);
TORCHCAIRN_API int64_t to_signed(const Value& value, int64_t min, int64_t max);
TORCHCAIRN_API double to_real(const Value& value, double max);
// The integer that these digits spell. Throws MismatchError.
TORCHCAIRN_API Value integer_named(const std::string& digits);

}  // namespace detail

// bool, a number, std::string or Value; or an optional, a vector or a map by string of those.
template <typename T>
concept Plain = detail::kIsPlain<T>;

namespace detail {

// The least that values take of a manifest. A Value takes ten times as much memory as a number, so
// what cannot be stored is refused before it is converted.
struct TORCHCAIRN_API PlainSize {
  size_t fields = 0;
  size_t bytes = 0;

  template <Plain T>
  void add(const T& plain) {
    if constexpr (std::same_as<T, std::string>) {
      bytes += plain.size();
      ++fields;
    } else if constexpr (std::same_as<T, bool>) {
      ++fields;
    } else if constexpr (requires { plain.has_value(); }) {
      if (plain) add<typename T::value_type>(*plain);
    } else if constexpr (requires { typename T::mapped_type; }) {
      fields += 2 * plain.size();
      for (const auto& [name, item] : plain) {
        add(name);
        add(item);
      }
    } else if constexpr (requires { requires std::floating_point<typename T::value_type>; }) {
      bytes += plain.size() * sizeof(double);
    } else if constexpr (requires { typename T::value_type; }) {
      fields += plain.size();
      for (const auto& item : plain) add<typename T::value_type>(item);
    }
  }

  // Throws UnsupportedError if that is more than a checkpoint can hold.
  void check() const;
};

template <Plain T>
Value unchecked_value(const T& plain) {
  if constexpr (std::constructible_from<Value, T>) {
    return Value(plain);
  } else if constexpr (requires { plain.has_value(); }) {
    return plain ? unchecked_value<typename T::value_type>(*plain) : Value();
  } else if constexpr (requires { typename T::mapped_type; }) {
    Value::Items items;
    for (const auto& [name, item] : plain) items.emplace_back(name, unchecked_value(item));
    return Value::dict(std::move(items));
  } else {
    Value::List items;
    items.reserve(plain.size());
    for (const auto& item : plain) items.push_back(unchecked_value<typename T::value_type>(item));
    return Value::list(std::move(items));
  }
}

// Both throw UnsupportedError for more than a checkpoint can hold.
template <Plain Item>
Value list_value(const auto& items) {
  PlainSize size;
  if constexpr (!std::floating_point<Item>) size.fields = std::size(items);
  for (const Item& item : items) size.add(item);
  size.check();
  Value::List values;
  values.reserve(std::size(items));
  for (const Item& item : items) values.push_back(unchecked_value(item));
  return Value::list(std::move(values));
}

Value dict_value(const auto& map) {
  PlainSize size{.fields = 2 * map.size()};
  for (const auto& [key, item] : map) size.add(key), size.add(item);
  size.check();
  Value::List flat;
  flat.reserve(2 * map.size());
  for (const auto& [key, item] : map) {
    flat.push_back(unchecked_value(key));
    flat.push_back(unchecked_value(item));
  }
  return Value::list(std::move(flat)).with_type("dict");
}

}  // namespace detail

// Throws UnsupportedError for more than a checkpoint can hold.
template <Plain T>
Value to_value(const T& plain) {
  detail::PlainSize size;
  size.add(plain);
  size.check();
  return detail::unchecked_value(plain);
}

// Throws MismatchError for a value of another kind, or a number that T cannot hold.
template <typename T>
  requires Plain<T> || std::integral<T>
T from_value(const Value& value) {
  using Limits = std::numeric_limits<std::conditional_t<std::integral<T>, T, int>>;
  if constexpr (std::same_as<T, Value>) {
    return value;
  } else if constexpr (std::same_as<T, bool>) {
    return value.as_bool();
  } else if constexpr (std::unsigned_integral<T>) {
    return static_cast<T>(detail::to_unsigned(value, Limits::max()));
  } else if constexpr (std::integral<T>) {
    return static_cast<T>(detail::to_signed(value, Limits::min(), Limits::max()));
  } else if constexpr (std::floating_point<T>) {
    return static_cast<T>(detail::to_real(value, std::numeric_limits<T>::max()));
  } else if constexpr (std::same_as<T, std::string>) {
    return value.as_string();
  } else if constexpr (requires(T plain) { plain.has_value(); }) {
    return value.is_none() ? T() : T(from_value<typename T::value_type>(value));
  } else if constexpr (requires { typename T::mapped_type; }) {
    T items;
    for (const auto& [name, item] : value.items())
      items[name] = from_value<typename T::mapped_type>(item);
    return items;
  } else {
    if (value.is_dict()) throw MismatchError("expected a list, but the value is a dict");
    T items;
    for (const Value& item : value.as_list())
      items.push_back(from_value<typename T::value_type>(item));
    return items;
  }
}

}  // namespace torchcairn
