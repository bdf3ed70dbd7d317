// The StateTraits that come with the library: here for numbers, text, enums, atomics, random
// engines and LibTorch's objects, and in the headers that this includes for containers and
// pointers.
#pragma once

#include <atomic>
#include <bitset>
#include <complex>
#include <istream>
#include <ostream>

#include "torchcairn/containers.h"
#include "torchcairn/pointers.h"

namespace torch::optim {
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim
namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize

namespace torchcairn {

// What the stock class counts, without the members of a subclass. It is for a subclass whose own
// members never change, or for the StateTraits of one that lists them beside this.
TORCHCAIRN_API State counts_of(torch::optim::LRScheduler& scheduler);
TORCHCAIRN_API State counts_of(torch::optim::ReduceLROnPlateauScheduler& scheduler);

namespace detail {

template <typename T>
concept HasArchive =
    requires(T& object, torch::serialize::OutputArchive& out, torch::serialize::InputArchive& in) {
      object.save(out);
      object.load(in);
    };

template <typename T>
concept Scheduler = std::derived_from<T, torch::optim::LRScheduler> ||
                    std::derived_from<T, torch::optim::ReduceLROnPlateauScheduler>;

// A random engine or distribution.
template <typename T>
concept Random = (requires(T& engine) { engine.discard(1); } ||
                  requires(T& distribution) { typename T::param_type::distribution_type; }) &&
                 requires(T& random, std::iostream& stream) {
                   stream << random;
                   stream >> random;
                 };

template <typename T>
concept Object = std::is_class_v<T> && !Holder<T> &&
                 (std::derived_from<T, torch::nn::Module> || std::derived_from<T, Stateful> ||
                  std::derived_from<T, torch::optim::Optimizer> || Scheduler<T> || HasArchive<T> ||
                  Random<T> || std::derived_from<T, torch::jit::Object>);

TORCHCAIRN_API State archive_of(std::function<void(torch::serialize::OutputArchive&)> save,
                                std::function<void(torch::serialize::InputArchive&)> load);
TORCHCAIRN_API State text_of(std::function<void(std::ostream&)> write,
                             std::function<Assignment(std::istream&)> read);

// The class by which the program has named a scheduler.
struct SchedulerClass {
  const std::type_info& type;
  size_t size = 0;
  std::optional<State> archive;
};
TORCHCAIRN_API State scheduler_of(torch::optim::LRScheduler& scheduler, SchedulerClass named);
TORCHCAIRN_API State scheduler_of(torch::optim::ReduceLROnPlateauScheduler& scheduler,
                                  SchedulerClass named);
// A member of one of Python's enums gives its value.
TORCHCAIRN_API Value enum_value(const State& saved);

template <typename T>
std::optional<State> archive_if_any(T& object) {
  if constexpr (HasArchive<T>) {
    return archive_of([&object](auto& archive) { object.save(archive); },
                      [&object](auto& archive) { object.load(archive); });
  }
  return std::nullopt;
}

template <typename T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T> || std::same_as<T, std::string> ||
                 std::same_as<T, Value>;

template <Scalar T>
Value scalar_value(const T& scalar) {
  if constexpr (std::is_enum_v<T>) {
    return Value(+static_cast<std::underlying_type_t<T>>(scalar));
  } else if constexpr (std::is_arithmetic_v<T>) {
    return Value(scalar);
  } else {
    return to_value(scalar);
  }
}

template <Scalar T>
T scalar_from(const State& saved) {
  if constexpr (std::is_enum_v<T>) {
    using Underlying = std::underlying_type_t<T>;
    return static_cast<T>(from_value<Underlying>(enum_value(saved)));
  } else {
    return from_value<T>(saved.value());
  }
}

template <typename T>
State copy_of(const T& constant) {
  if constexpr (Scalar<T>) {
    return State::constant_of(scalar_value(constant));
  } else if constexpr (Plain<T>) {
    if (make_one_value<T>(std::views::single(std::cref(constant))))
      return State::constant_of(to_value(constant));
  }
  const auto copy = std::make_shared<T>(constant);
  const auto accept = [copy](const State& saved) -> Assignment {
    if constexpr (Plain<T>) {
      return [copy, saved] { saved.as<T>() == *copy ? void() : refuse_constant(); };
    }
    refuse_constant();
  };
  return variable([copy] { return own(copy); }, accept, VariableKind::kCopy);
}

}  // namespace detail

template <detail::Scalar T>
  requires(!std::same_as<T, long double>)
struct StateTraits<T> : detail::ForVariables {
  static State state(T& scalar) {
    return detail::variable([&scalar] { return State::constant_of(detail::scalar_value(scalar)); },
                            [&scalar](const State& saved) -> detail::Assignment {
                              return [&scalar, it = detail::scalar_from<T>(saved)] { scalar = it; };
                            });
  }
};

// A variable takes the saved shape, dtype and layout, and may be undefined. Its memory is used
// again only if no other tensor shares it. A parameter is filled in place, and has to fit.
template <>
struct TORCHCAIRN_API StateTraits<at::Tensor> : detail::ForVariables {
  static State state(at::Tensor& tensor);
};

template <>
struct TORCHCAIRN_API StateTraits<at::Generator> : detail::ForVariables {
  static State state(at::Generator& generator);
};

template <detail::HasTraits T>
struct StateTraits<std::atomic<T>> : detail::ForVariables {
  static State state(std::atomic<T>& atomic) {
    return converted([&atomic] { return atomic.load(); }, [&atomic](T it) { atomic.store(it); });
  }
};

template <detail::HasTraits T>
struct StateTraits<std::complex<T>> : detail::ForVariables {
  static State state(std::complex<T>& number) {
    return converted([&number] { return std::pair(number.real(), number.imag()); },
                     [&number](std::pair<T, T> it) { number = {it.first, it.second}; });
  }
};

template <size_t kSize>
struct StateTraits<std::bitset<kSize>> : detail::ForVariables {
  static State state(std::bitset<kSize>& bits) {
    const auto get = [&bits] {
      std::array<bool, kSize> flags{};
      for (size_t i = 0; i < kSize; ++i) flags[i] = bits[i];
      return flags;
    };
    return converted(get, [&bits](const std::array<bool, kSize>& flags) {
      for (size_t i = 0; i < kSize; ++i) bits[i] = flags[i];
    });
  }
};

// A std::chrono::duration, as its count and its unit in seconds.
template <typename T>
  requires requires(T span) { T(span.count()), typename T::period(); }
struct StateTraits<T> : detail::ForVariables {
  static State state(T& span) {
    return detail::whole({{"count", converted([&span] { return span.count(); },
                                              [&span](T::rep it) { span = T(it); })},
                          {"unit", detail::condition(std::to_string(T::period::num) + "/" +
                                                         std::to_string(T::period::den) + " s",
                                                     "Use a duration of the saved unit")}});
  }
};

// An AnyModule.
template <detail::Holder T>
  requires(!requires { typename T::ContainedType; })
struct StateTraits<T> : detail::ForVariables {
  static State state(T& any) {
    return State::asking([&any] { return any.is_empty() ? State::constant_of({}) : any.ptr(); });
  }
};

template <detail::Object T>
struct StateTraits<T> : detail::ForObjects {
  static State state(T& object) {
    if constexpr (std::derived_from<T, torch::nn::Module>) {
      return static_cast<const torch::nn::Module&>(object);
    } else if constexpr (std::derived_from<T, torch::jit::Object>) {
      return T(object);
    } else if constexpr (std::derived_from<T, Stateful>) {
      return static_cast<Stateful&>(object);
    } else if constexpr (std::derived_from<T, torch::optim::Optimizer>) {
      // Named through T, since the class may be incomplete where this template is defined.
      return static_cast<std::conditional_t<true, torch::optim::Optimizer, T>&>(object);
    } else if constexpr (detail::Scheduler<T>) {
      return detail::scheduler_of(object, {typeid(T), sizeof(T), detail::archive_if_any(object)});
    } else if constexpr (detail::HasArchive<T>) {
      return *detail::archive_if_any(object);
    } else {
      return detail::text_of([&object](std::ostream& out) { out << object; },
                             [&object](std::istream& in) -> detail::Assignment {
                               T saved = object;
                               in >> saved;
                               return [&object, saved] { object = saved; };
                             });
    }
  }
};

}  // namespace torchcairn
