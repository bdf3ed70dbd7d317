// StateTraits for what may be empty: optionals, smart pointers and module holders.
//
// An empty one is stored as None. A restore goes into the object that is there, and makes one if
// there is none.
#pragma once

#include "torchcairn/fitting.h"

namespace torchcairn {
namespace detail {

// `inside`, which is stored once if several pointers lead to `object`.
TORCHCAIRN_API State shared(State inside, std::shared_ptr<const void> object,
                            const std::type_info& type);

// Within one restore, pointers that were saved with one object get one object, and no others do.
struct Sharing {
  std::shared_ptr<void> object;  // Null if one has to be made, and passed to note_made().
  bool is_filled = false;        // By another pointer's assignment.
};
TORCHCAIRN_API Sharing find_sharing(const State& saved, const std::type_info& type,
                                    std::shared_ptr<void> live);
TORCHCAIRN_API void note_made(const State& saved, const std::type_info& type,
                              std::shared_ptr<void> object);

// A pointer to a base class does not say which class to make. A module's keys would show it.
template <typename Object>
std::unique_ptr<Object> new_object() {
  if constexpr (std::is_abstract_v<Object> ||
                (std::is_polymorphic_v<Object> && !std::is_final_v<Object> && !kHasMake<Object> &&
                 !std::derived_from<Object, torch::nn::Module>)) {
    refuse_to_make(typeid(Object));
  } else {
    return std::unique_ptr<Object>(new Object(made<Object>()));
  }
}

// Fills `live`, or an object from `make` if that is null or has to be another.
template <typename Pointer, typename Object>
Assignment fit_shared(Pointer& pointer, const State& saved, std::shared_ptr<Object> live,
                      auto make) {
  const Sharing found = find_sharing(saved, typeid(Object), std::move(live));
  auto object = std::static_pointer_cast<Object>(found.object);
  if (!object) note_made(saved, typeid(Object), object = make());
  return all_of({found.is_filled ? Assignment() : fit(refer_to(*object), saved)},
                [&pointer, object] { pointer = Pointer(object); });
}

template <typename Pointer, typename Object>
struct PointerTraits : ForVariables {
  static constexpr bool kIsShared = SharedPointer<Pointer> || Holder<Pointer>;

  static Pointer make()
    requires Holder<Pointer>
  {
    return Pointer(nullptr);
  }

  static State state(Pointer& pointer) {
    return variable(std::bind_front(current, std::ref(pointer)),
                    std::bind_front(accept, std::ref(pointer)), VariableKind::kPointer);
  }

  static std::shared_ptr<Object> owner_of(const Pointer& pointer) {
    if constexpr (Holder<Pointer>) {
      return pointer ? pointer.ptr() : nullptr;
    } else {
      return pointer;
    }
  }

  static State current(Pointer& pointer) {
    if (!pointer) return State::constant_of({});
    if constexpr (kIsShared) return shared(refer_to(*pointer), owner_of(pointer), typeid(Object));
    return refer_to(*pointer);
  }

  static Assignment accept(Pointer& pointer, const State& saved) {
    if (is_none(saved)) {
      check_can_be_dropped(current(pointer));
      return [&pointer] { reset(pointer); };
    }
    if constexpr (kIsShared) {
      return accept_shared(pointer, saved);
    } else {
      return pointer ? fit(refer_to(*pointer), saved) : accept_new(pointer, saved);
    }
  }

  static void reset(Pointer& pointer) {
    if constexpr (Holder<Pointer>) {
      pointer = make();
    } else {
      pointer.reset();
    }
  }

  static Assignment accept_new(Pointer& pointer, const State& saved) {
    if constexpr (!UniquePointer<Pointer>) {
      return fit_new<Object>(saved, "", [&pointer](auto&&... arguments) -> Object& {
        return pointer.emplace(std::move(arguments)...);
      });
    } else if constexpr (std::constructible_from<Pointer, std::unique_ptr<Object>>) {
      const auto fresh = std::make_shared<std::unique_ptr<Object>>(new_object<Object>());
      return all_of({fit(refer_to(**fresh), saved)},
                    [&pointer, fresh] { pointer = std::move(*fresh); });
    } else {
      refuse_to_make(typeid(Object));
    }
  }

  static Assignment accept_shared(Pointer& pointer, const State& saved) {
    if (pointer && holds_objects(refer_to(*pointer))) {  // Others refer to those, so it stays.
      note_made(saved, typeid(Object), owner_of(pointer));
      return fit(refer_to(*pointer), saved);
    }
    return fit_shared(pointer, saved, owner_of(pointer), new_object<Object>);
  }
};

}  // namespace detail

template <detail::HasTraits Object>
struct StateTraits<std::optional<Object>> : detail::PointerTraits<std::optional<Object>, Object> {};

template <detail::HasTraits Object, typename Deleter>
struct StateTraits<std::unique_ptr<Object, Deleter>>
    : detail::PointerTraits<std::unique_ptr<Object, Deleter>, Object> {};

template <detail::HasTraits Object>
struct StateTraits<std::shared_ptr<Object>>
    : detail::PointerTraits<std::shared_ptr<Object>, Object> {};

// A const object cannot change, so a restore points the pointer to a new one.
template <detail::HasTraits Object>
struct StateTraits<std::shared_ptr<const Object>> : detail::ForVariables {
  static State state(std::shared_ptr<const Object>& pointer) {
    const auto current = [&pointer] {
      return pointer ? detail::shared(detail::look_at(*pointer), pointer, typeid(Object))
                     : State::constant_of({});
    };
    const auto make = [&pointer] {
      if constexpr (std::copy_constructible<Object>) {  // A copy keeps the members that are not
                                                        // state.
        if (pointer) return std::make_unique<Object>(*pointer);
      }
      return detail::new_object<Object>();
    };
    const auto accept = [&pointer, make](const State& saved) -> detail::Assignment {
      if (detail::is_none(saved)) return [&pointer] { pointer.reset(); };
      return detail::fit_shared(pointer, saved, std::shared_ptr<Object>(), make);
    };
    return detail::variable(current, accept, detail::VariableKind::kCopy);
  }
};

template <detail::Holder Holder>
  requires detail::HasTraits<typename Holder::ContainedType>
struct StateTraits<Holder> : detail::PointerTraits<Holder, typename Holder::ContainedType> {};

}  // namespace torchcairn
