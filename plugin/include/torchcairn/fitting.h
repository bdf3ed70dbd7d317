// What StateTraits are built from.
#pragma once

#include <optional>
#include <typeinfo>

#include "torchcairn/state.h"

namespace torchcairn {
namespace detail {

enum class VariableKind : uint8_t {
  kPlain,      // Modules and the like within it are restored where they are.
  kPointer,    // The same, and if it holds any, it is no more than what it points to.
  kCopy,       // The object shows a copy of itself, into which nothing is restored.
  kGenerator,  // Assigned last, since other objects may draw from it as they load.
};

// Something that holds `current()`, and takes whatever `accept` does.
TORCHCAIRN_API State variable(std::function<State()> current, Accept accept,
                              VariableKind kind = VariableKind::kPlain);

// Accepts `saved` for `live`. An error has `name` before it.
TORCHCAIRN_API Assignment fit(const State& live, const State& saved, std::string_view name = {});
TORCHCAIRN_API void assign_now(const State& live, const State& saved);
// Whether a restore is only finding out what fits, and will run none of the assignments.
TORCHCAIRN_API bool is_trial();
// Runs those that are not empty, and then `last`.
TORCHCAIRN_API Assignment all_of(std::vector<Assignment> assignments, Assignment last = {});

// Each throws MismatchError for another kind of thing. Integer keys come as their digits.
TORCHCAIRN_API std::vector<State> list_items(const State& saved);
TORCHCAIRN_API State::Items dict_items(const State& saved);
// Whether `saved` is one value, and whether that value is None.
TORCHCAIRN_API bool is_value(const State& saved);
TORCHCAIRN_API bool is_none(const State& saved);

// A value that has to be the same at a restore. `advice` says what to do if it is not.
TORCHCAIRN_API State condition(Value value, std::string advice);

// All of `parts` is restored, or none.
TORCHCAIRN_API State whole(const State& parts);
TORCHCAIRN_API State tuple_of(std::vector<State> items);
TORCHCAIRN_API State dict_by_integers(State::Items items);

// Whether there is a module, an optimizer or the like in it, which others may refer to.
TORCHCAIRN_API bool holds_objects(const State& live);
// Throws MismatchError if it holds any.
TORCHCAIRN_API void check_can_be_dropped(const State& live);
[[noreturn]] TORCHCAIRN_API void refuse_to_make(const std::type_info& type);
[[noreturn]] TORCHCAIRN_API void refuse_constant();

template <typename T>
constexpr bool kHasMake = requires { StateTraits<T>::make(); };

template <typename T>
T made() {
  if constexpr (kHasMake<T>) {
    return StateTraits<T>::make();
  } else if constexpr (std::default_initializable<T>) {
    return T();  // NOLINT(bugprone-random-generator-seed): a restore fills it.
  } else {
    refuse_to_make(typeid(T));
  }
}

template <typename T>
State refer_to(T& object) {
  if constexpr (IsMarked<T, ForVariables>) {
    return StateTraits<T>::state(object);
  } else {
    return State::asking([&object] { return StateTraits<T>::state(object); });
  }
}

// Only for what a kCopy variable shows, which is never written.
template <typename T>
State look_at(const T& constant) {
  return refer_to(const_cast<T&>(constant));  // NOLINT(cppcoreguidelines-pro-type-const-cast)
}

// As the argument of a constructor, it has make() build the T in its place.
template <typename T>
struct Making {
  operator T() const { return made<T>(); }
};

// Accepts `saved` for a new T, which `emplace` builds from its arguments and returns. The T is not
// moved after that, since its members may refer to each other.
template <typename T>
Assignment fit_new(const State& saved, std::string name, const auto& emplace) {
  const auto fill = [saved, name = std::move(name)](const auto& in_place) {
    if constexpr (kHasMake<T> && IsMarked<T, ForVariables>) {
      return fit(refer_to<T>(in_place(made<T>())), saved, name);
    } else if constexpr (kHasMake<T>) {
      return fit(refer_to<T>(in_place(Making<T>())), saved, name);
    } else if constexpr (std::default_initializable<T>) {
      return fit(refer_to<T>(in_place()), saved, name);
    } else {
      return refuse_to_make(typeid(T)), Assignment();
    }
  };
  if (!is_trial()) return [fill, emplace] { all_of({fill(emplace)})(); };
  std::map<int, T> scratch;  // Unlike an optional, it can hold a C array.
  fill([&]<typename... Arguments>(Arguments&&... arguments) -> T& {
    return scratch.try_emplace(0, std::forward<Arguments>(arguments)...).first->second;
  });
  return {};
}

template <typename T>
State own(const std::shared_ptr<T>& object) {
  return State::asking([&object = *object] { return refer_to(object); }).keeping(object);
}

template <typename T>
T rebuilt(const State& saved) {
  T object = made<T>();
  assign_now(refer_to(object), saved);
  return object;
}

}  // namespace detail

// For StateTraits of a type that shows its state only through functions. `get` returns a copy of
// it, of any type that a State takes, and `set` is given the same after a restore.
//
//   return converted([&] { return clock.ticks(); }, [&](int64_t ticks) { clock.set(ticks); });
template <typename Get, typename Set>
State converted(Get get, Set set) {
  using Copy = std::decay_t<std::invoke_result_t<Get>>;
  const auto accept = [get, set](const State& saved) {
    const auto copy = std::make_shared<Copy>(get());
    return detail::all_of({detail::fit(detail::refer_to(*copy), saved)},
                          [set, copy] { set(std::move(*copy)); });
  };
  return detail::variable([get] { return detail::own(std::make_shared<Copy>(get())); }, accept,
                          detail::VariableKind::kCopy);
}

}  // namespace torchcairn
