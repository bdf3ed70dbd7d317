// StateTraits for the standard library's containers, of any items that have StateTraits.
//
// A restore gives each the length and the keys that it had. Items that are there already are
// restored where they are.
#pragma once

#include <forward_list>
#include <queue>
#include <set>
#include <stack>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <variant>

#include "torchcairn/numbers.h"

namespace torchcairn {
namespace detail {

template <typename Sequence>
struct SequenceTraits : ForVariables {
  using Item = std::ranges::range_value_t<Sequence>;
  static constexpr bool kCanGrow = Resizable<Sequence> && std::move_constructible<Item>;

  static State state(Sequence& items) {
    return variable(std::bind_front(current, std::ref(items)),
                    std::bind_front(accept, std::ref(items)));
  }

  static State current(Sequence& items) {
    if constexpr (Grid<Sequence>::kIsGrid) {
      if (const auto shape = Grid<Sequence>::shape_of(items))
        return Grid<Sequence>::state(items, *shape);
    }
    if constexpr (Plain<Item>) {
      if (make_one_value<Item>(items)) return State::constant_of(list_value<Item>(items));
    }
    std::vector<State> states;
    if constexpr (!std::same_as<Item, bool>) {
      for (Item& item : items) states.push_back(refer_to(item));
    }
    return State::list(std::move(states));
  }

  static Assignment accept(Sequence& items, const State& saved) {
    if constexpr (Grid<Sequence>::kIsGrid) {
      if (saved.is_tensor()) return Grid<Sequence>::accept(items, saved);
    }
    if constexpr (std::same_as<Item, bool>) {
      return accept_values(items, saved);
    } else if constexpr (Plain<Item>) {
      return is_value(saved) ? accept_values(items, saved) : accept_items(items, saved);
    } else {
      return accept_items(items, saved);
    }
  }

  static Assignment accept_values(Sequence& items, const State& saved) {
    auto values = from_value<std::vector<Item>>(saved.value());
    if (!kCanGrow && values.size() != std::size(items))
      refuse_length(values.size(), std::size(items));
    return [&items, values = std::move(values)] {
      if constexpr (kCanGrow) items.resize(values.size());
      std::copy(values.begin(), values.end(), std::begin(items));
    };
  }

  static Assignment accept_items(Sequence& items, const State& saved) {
    const std::vector<State> sources = list_items(saved);
    const size_t length = sources.size();
    if (!kCanGrow && length != std::size(items)) refuse_length(length, std::size(items));
    std::vector<Assignment> steps;
    const auto take_next = [&](Item& item) {
      steps.push_back(fit(refer_to(item), sources[steps.size()], std::to_string(steps.size())));
    };
    for (Item& item : items)
      steps.size() < length ? take_next(item) : check_can_be_dropped(refer_to(item));
    if constexpr (kCanGrow) {
      const auto added = std::make_shared<std::deque<Item>>();
      while (steps.size() < length) take_next(added->emplace_back(made<Item>()));
      return all_of(std::move(steps), [&items, added, length] {
        while (items.size() > length) items.pop_back();
        for (Item& item : *added) items.push_back(std::move(item));
      });
    }
    return all_of(std::move(steps));
  }
};

// Stored as the list of its items, of which a restore makes a new one.
template <typename Container, typename Item = Container::value_type>
struct RebuiltTraits : ForVariables {
  static State state(Container& container) {
    const auto get = [&container] {
      std::vector<Item> items(container.begin(), container.end());
      if (!items.empty() && holds_objects(refer_to(items[0]))) {
        throw UnsupportedError(
            "its modules or optimizers have no names. Keep them in a sequence, or in a map with "
            "strings, integers or enums as its keys");
      }
      return items;
    };
    return converted(get, [&container](const std::vector<Item>& items) {
      if constexpr (requires { typename Container::key_type; }) {
        container.clear();
        container.insert(items.begin(), items.end());
      } else {
        container.assign(items.begin(), items.end());
      }
    });
  }
};

template <typename Map>
using Entry = std::pair<typename Map::key_type, typename Map::mapped_type>;

template <typename Key>
concept Name = std::same_as<Key, std::string> ||
               (Number<Key> && !std::floating_point<Key> && !std::same_as<Key, bool>);

template <Name Key>
std::string name_of(const Key& key) {
  if constexpr (std::same_as<Key, std::string>) {
    return key;
  } else if constexpr (std::is_enum_v<Key>) {
    return name_of(static_cast<std::underlying_type_t<Key>>(key));
  } else {
    return std::to_string(+key);
  }
}

template <Name Key>
Key key_named(const std::string& name) {
  if constexpr (std::same_as<Key, std::string>) {
    return name;
  } else if constexpr (std::is_enum_v<Key>) {
    return static_cast<Key>(key_named<std::underlying_type_t<Key>>(name));
  } else {
    return from_value<Key>(integer_named(name));
  }
}

template <Name Key>
State dict_by(State::Items items) {
  return std::same_as<Key, std::string> ? State::dict(std::move(items))
                                        : dict_by_integers(std::move(items));
}

// A map whose keys can be parts of a checkpoint's keys.
template <typename Map>
struct DictTraits : ForVariables {
  using Key = Map::key_type;
  using Item = Map::mapped_type;

  static State state(Map& map) {
    return variable(std::bind_front(current, std::ref(map)),
                    std::bind_front(accept, std::ref(map)));
  }

  static State current(Map& map) {
    if constexpr (Plain<Key> && Plain<Item>) {
      if (make_one_value<Item>(std::views::values(map))) return State::constant_of(dict_value(map));
    }
    State::Items items;
    for (auto& [key, item] : map) items.emplace_back(name_of(key), refer_to(item));
    return dict_by<Key>(std::move(items));
  }

  static Assignment accept(Map& map, const State& saved) {
    const auto added = std::make_shared<std::map<Key, Item>>();
    std::set<const Item*> kept;
    std::vector<Assignment> steps;
    for (const auto& [name, source] : dict_items(saved)) {
      Key key = key_named<Key>(name);
      const auto live = map.find(key);
      if (live != map.end()) kept.insert(&live->second);
      Item& item = live != map.end() ? live->second
                                     : added->emplace(std::move(key), made<Item>()).first->second;
      steps.push_back(fit(refer_to(item), source, name));
    }
    for (auto& [key, item] : map) {
      if (!kept.contains(&item)) check_can_be_dropped(refer_to(item));
    }
    return all_of(std::move(steps), [&map, added, kept = std::move(kept)] {
      std::erase_if(map, [&](const auto& entry) { return !kept.contains(&entry.second); });
      for (auto& [key, item] : *added) map.emplace(key, std::move(item));
    });
  }
};

template <typename Map>
using MapTraits = std::conditional_t<Name<typename Map::key_type>, DictTraits<Map>,
                                     RebuiltTraits<Map, Entry<Map>>>;

template <typename Adaptor>
struct AdaptorTraits : ForVariables {
  struct Inside : Adaptor {
    static constexpr auto kContainer = &Inside::c;
  };
  static State state(Adaptor& adaptor) { return refer_to(adaptor.*Inside::kContainer); }
};

template <typename Tuple, typename... Items>
struct TupleTraits : ForVariables {
  static Tuple make() { return Tuple(made<Items>()...); }

  static State state(Tuple& tuple) {
    const auto current = [&tuple] {
      return std::apply([](Items&... items) { return tuple_of({refer_to(items)...}); }, tuple);
    };
    return variable(current, [current](const State& saved) { return fit(current(), saved); });
  }
};

}  // namespace detail

template <typename Sequence>
  requires detail::kIsSequence<Sequence> && detail::HasTraits<std::ranges::range_value_t<Sequence>>
struct StateTraits<Sequence> : detail::SequenceTraits<Sequence> {};

template <detail::HasTraits Key, detail::HasTraits Item, typename... Rest>
struct StateTraits<std::map<Key, Item, Rest...>> : detail::MapTraits<std::map<Key, Item, Rest...>> {
};

template <detail::HasTraits Key, detail::HasTraits Item, typename... Rest>
struct StateTraits<std::unordered_map<Key, Item, Rest...>>
    : detail::MapTraits<std::unordered_map<Key, Item, Rest...>> {};

template <detail::HasTraits Key, detail::HasTraits Item, typename... Rest>
struct StateTraits<std::multimap<Key, Item, Rest...>>
    : detail::RebuiltTraits<std::multimap<Key, Item, Rest...>, std::pair<Key, Item>> {};

template <detail::HasTraits Key, detail::HasTraits Item, typename... Rest>
struct StateTraits<std::unordered_multimap<Key, Item, Rest...>>
    : detail::RebuiltTraits<std::unordered_multimap<Key, Item, Rest...>, std::pair<Key, Item>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::set<Key, Rest...>> : detail::RebuiltTraits<std::set<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::multiset<Key, Rest...>>
    : detail::RebuiltTraits<std::multiset<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::unordered_set<Key, Rest...>>
    : detail::RebuiltTraits<std::unordered_set<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::unordered_multiset<Key, Rest...>>
    : detail::RebuiltTraits<std::unordered_multiset<Key, Rest...>> {};

template <detail::HasTraits Item, typename Allocator>
struct StateTraits<std::forward_list<Item, Allocator>>
    : detail::RebuiltTraits<std::forward_list<Item, Allocator>> {};

template <typename Item, detail::HasTraits Container>
struct StateTraits<std::queue<Item, Container>>
    : detail::AdaptorTraits<std::queue<Item, Container>> {};

template <typename Item, detail::HasTraits Container>
struct StateTraits<std::stack<Item, Container>>
    : detail::AdaptorTraits<std::stack<Item, Container>> {};

template <typename Item, detail::HasTraits Container, typename Compare>
struct StateTraits<std::priority_queue<Item, Container, Compare>>
    : detail::AdaptorTraits<std::priority_queue<Item, Container, Compare>> {};

template <detail::HasTraits First, detail::HasTraits Second>
struct StateTraits<std::pair<First, Second>>
    : detail::TupleTraits<std::pair<First, Second>, First, Second> {};

template <detail::HasTraits... Items>
struct StateTraits<std::tuple<Items...>> : detail::TupleTraits<std::tuple<Items...>, Items...> {};

template <>
struct StateTraits<std::monostate> : detail::ForVariables {
  static State state(std::monostate& /*nothing*/) { return State::constant_of({}); }
};

// A dict with one entry, whose key is the index of the alternative.
template <detail::HasTraits... Alternatives>
struct StateTraits<std::variant<Alternatives...>> : detail::ForVariables {
  using Variant = std::variant<Alternatives...>;

  static Variant make() { return with_alternative<0>(); }

  static State state(Variant& variant) {
    return detail::variable(std::bind_front(current, std::ref(variant)),
                            std::bind_front(accept, std::ref(variant)));
  }

 private:
  template <size_t kIndex>
  static Variant with_alternative() {
    return Variant(std::in_place_index<kIndex>,
                   detail::made<std::variant_alternative_t<kIndex, Variant>>());
  }

  static State current(Variant& variant) {
    const State item = std::visit([](auto& held) { return detail::refer_to(held); }, variant);
    return detail::dict_by_integers({{std::to_string(variant.index()), item}});
  }

  static detail::Assignment accept(Variant& variant, const State& saved) {
    const State::Items items = detail::dict_items(saved);
    const size_t index = items.size() == 1 ? detail::key_named<size_t>(items[0].first) : SIZE_MAX;
    if (index == variant.index()) return detail::fit(current(variant), saved);
    if (index >= sizeof...(Alternatives))
      throw MismatchError("what was saved is none of the variant's alternatives");
    detail::check_can_be_dropped(current(variant));
    constexpr auto kMakers = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{&with_alternative<kIndex>...};
    }(std::index_sequence_for<Alternatives...>());
    const auto other = std::make_shared<Variant>(kMakers[index]());
    return detail::all_of({detail::fit(current(*other), saved)},
                          [&variant, other] { variant = std::move(*other); });
  }
};

template <detail::Name Key, detail::HasTraits Item>
struct StateTraits<torch::OrderedDict<Key, Item>> : detail::ForVariables {
  using Dict = torch::OrderedDict<Key, Item>;

  static State state(Dict& dict) {
    return detail::variable(std::bind_front(current, std::ref(dict)),
                            std::bind_front(accept, std::ref(dict)));
  }

 private:
  static State current(Dict& dict) {
    State::Items items;
    for (auto& entry : dict)
      items.emplace_back(detail::name_of(entry.key()), detail::refer_to(entry.value()));
    return detail::dict_by<Key>(std::move(items));
  }

  // The items are restored in a map, and then put in their saved order.
  static detail::Assignment accept(Dict& dict, const State& saved) {
    const auto items = std::make_shared<std::map<Key, Item>>();
    for (const auto& entry : dict) items->emplace(entry.key(), entry.value());
    return detail::all_of({detail::fit(detail::refer_to(*items), saved)}, [&dict, items, saved] {
      dict.clear();
      for (const auto& [name, source] : detail::dict_items(saved)) {
        const Key key = detail::key_named<Key>(name);
        dict.insert(key, std::move(items->at(key)));
      }
    });
  }
};

}  // namespace torchcairn
