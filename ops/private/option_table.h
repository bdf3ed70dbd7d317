// How options cross from Python: one row for each, with its name and its field. The field's type
// says what Python may give, and _native/calls.py sets the options through the rows.
#pragma once

#include <map>

#include "private/classes.h"
#include "training/settings.h"

namespace torchcairn::ops {

// Both throw InvalidArgumentError, naming `option`.
DType to_dtype(std::string_view option, const std::string& name);
size_t to_size(std::string_view option, int64_t number);

// The TorchScript type in which a field crosses, and the way from that to the field's own.
template <typename Field>
struct Crossing {
  using Type = Field;
  static Field convert(std::string_view, Type given) { return given; }
};
template <typename Field>
struct Crossing<std::optional<Field>> : Crossing<Field> {};
template <>
struct Crossing<size_t> {
  using Type = int64_t;
  static constexpr auto convert = to_size;
};
template <>
struct Crossing<DType> {
  using Type = std::string;
  static constexpr auto convert = to_dtype;
};
template <>
struct Crossing<MetricMode> {
  using Type = std::string;
  static auto convert(std::string_view, const Type& name) { return metric_mode_named(name); }
};
template <>
struct Crossing<std::vector<int>> {
  using Type = Ints;
  static std::vector<int> convert(std::string_view, const Type& given) {
    return {given.begin(), given.end()};
  }
};
template <typename Item>
struct Crossing<std::map<std::string, Item>> {
  using Type = c10::Dict<std::string, typename Crossing<Item>::Type>;
  static std::map<std::string, Item> convert(std::string_view option, const Type& given) {
    std::map<std::string, Item> map;
    for (const auto& entry : given)
      map[entry.key()] = Crossing<Item>::convert(option, entry.value());
    return map;
  }
};

// The rows for the `Options` that `options_of` finds in a `Holder`.
template <typename Holder, typename Options>
class OptionTable {
 public:
  OptionTable(torch::class_<Holder>& holder, Options& (*options_of)(Holder&))
      : holder_(holder), options_of_(options_of) {}

  template <typename Field>
  OptionTable& row(const std::string& name, Field Options::* field) {
    const auto set = [name, field, options_of = options_of_](
                         const Pointer<Holder>& self, Maybe<typename Crossing<Field>::Type> given) {
      options_of(*self).*field = Crossing<Field>::convert(name, std::move(given).value());
    };
    holder_.def("option_" + name, set, "", {torch::arg(name)});
    return *this;
  }

 private:
  torch::class_<Holder>& holder_;
  Options& (*options_of_)(Holder&);
};

}  // namespace torchcairn::ops
