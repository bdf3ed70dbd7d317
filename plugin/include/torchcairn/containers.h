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
  static constexpr bool kCanGrow =
      Resizable<Sequence> &&
      (std::move_constructible<Item> || !std::ranges::contiguous_range<Sequence>);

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
    for (Item& item : items) {
      const size_t i = steps.size();
      if (i >= length) check_can_be_dropped(refer_to(item));
      if (i < length) steps.push_back(fit(refer_to(item), sources[i], std::to_string(i)));
    }
    if constexpr (kCanGrow) {
      const size_t kept = steps.size();
      steps.emplace_back([&items, length] {
        while (items.size() > length) items.pop_back();
        if constexpr (std::ranges::contiguous_range<Sequence>) items.reserve(length);
      });
      const auto append = [&items](auto&&... arguments) -> Item& {
        return items.emplace_back(std::move(arguments)...);
      };
      for (size_t i = kept; i < length; ++i)
        steps.push_back(fit_new<Item>(sources[i], std::to_string(i), append));
    }
    return all_of(std::move(steps));
  }
};

// For a container whose items have no places of their own: a restore goes through `accept` alone.
template <typename Container>
State unnamed_items(Container& container, auto state_of_item, Accept accept) {
  const auto current = [&container, state_of_item] {
    std::vector<State> states;
    for (auto& item : container) states.push_back(state_of_item(item));
    if (!states.empty() && holds_objects(states[0])) {
      throw UnsupportedError(
          "its modules or optimizers have no names. Keep them in a sequence, or in a map with "
          "strings, integers or enums as its keys");
    }
    return State::list(std::move(states));
  };
  return variable(current, std::move(accept), VariableKind::kCopy);
}

template <typename Set>
struct SetTraits : ForVariables {
  using Key = Set::key_type;

  static State state(Set& set) {
    return unnamed_items(set, look_at<Key>, [&set](const State& saved) {
      const auto keys = std::make_shared<std::vector<Key>>();
      return all_of({fit(refer_to(*keys), saved)}, [&set, keys] {
        set.clear();
        set.insert(std::move_iterator(keys->begin()), std::move_iterator(keys->end()));
      });
    });
  }
};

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

// A dict if its keys can be parts of a checkpoint's keys, and else the list of its entries.
template <typename Map, bool kIsDict = Name<typename Map::key_type>>
struct MapTraits : ForVariables {
  using Key = Map::key_type;
  using Item = Map::mapped_type;

  static State state(Map& map) {
    if constexpr (kIsDict) {
      return variable(std::bind_front(as_dict, std::ref(map)),
                      std::bind_front(accept, std::ref(map)));
    } else {
      const auto as_pair = [](auto& it) {
        return tuple_of({look_at(it.first), refer_to(it.second)});
      };
      return unnamed_items(map, as_pair, std::bind_front(accept, std::ref(map)));
    }
  }

  static State as_dict(Map& map) {
    if constexpr (Plain<Key> && Plain<Item>) {
      if (make_one_value<Item>(std::views::values(map))) return State::constant_of(dict_value(map));
    }
    State::Items items;
    for (auto& [key, item] : map) items.emplace_back(name_of(key), refer_to(item));
    return dict_by<Key>(std::move(items));
  }

  static std::vector<std::tuple<std::string, Key, State>> entries_in(const State& saved) {
    std::vector<std::tuple<std::string, Key, State>> entries;
    if constexpr (kIsDict) {
      for (const auto& [name, item] : dict_items(saved))
        entries.emplace_back(name, key_named<Key>(name), item);
    } else {
      for (const State& entry : list_items(saved)) {
        const std::vector<State> pair = list_items(entry);
        if (pair.size() != 2) refuse_length(pair.size(), 2);
        entries.emplace_back(std::to_string(entries.size()), rebuilt<Key>(pair[0]), pair[1]);
      }
    }
    return entries;
  }

  static Assignment accept(Map& map, const State& saved) {
    const auto kept = std::make_shared<std::set<const Item*>>();
    std::vector<Assignment> steps = {[&map, kept] {
      std::erase_if(map, [&](const auto& entry) { return !kept->contains(&entry.second); });
    }};
    auto next = map.begin();  // Equal keys are neighbours, and are paired in their order.
    for (const auto& [name, key, source] : entries_in(saved)) {
      const auto [first, end] = map.equal_range(key);
      if (first == end || !kept->contains(&first->second)) next = first;
      if (next != end) {
        kept->insert(&next->second);
        steps.push_back(fit(refer_to(next++->second), source, name));
        continue;
      }
      steps.push_back(fit_new<Item>(source, name, [&map, key](auto&&... arguments) -> Item& {
        return map
            .emplace_hint(map.end(), std::piecewise_construct, std::forward_as_tuple(key),
                          std::forward_as_tuple(std::move(arguments)...))
            ->second;
      }));
    }
    for (auto& [key, item] : map) {
      if (!kept->contains(&item)) check_can_be_dropped(refer_to(item));
    }
    return all_of(std::move(steps));
  }
};

template <typename Adaptor>
struct AdaptorTraits : ForVariables {
  struct Inside : Adaptor {
    static constexpr auto kContainer = &Inside::c;
  };
  static State state(Adaptor& adaptor) { return refer_to(adaptor.*Inside::kContainer); }
};

template <typename Tuple, typename... Items>
struct TupleTraits : ForVariables {
  static Tuple make()
    requires(kHasMake<Items> || ...)
  {
    return Tuple(made<Items>()...);
  }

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
    : detail::MapTraits<std::multimap<Key, Item, Rest...>, false> {};

template <detail::HasTraits Key, detail::HasTraits Item, typename... Rest>
struct StateTraits<std::unordered_multimap<Key, Item, Rest...>>
    : detail::MapTraits<std::unordered_multimap<Key, Item, Rest...>, false> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::set<Key, Rest...>> : detail::SetTraits<std::set<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::multiset<Key, Rest...>> : detail::SetTraits<std::multiset<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::unordered_set<Key, Rest...>>
    : detail::SetTraits<std::unordered_set<Key, Rest...>> {};

template <detail::HasTraits Key, typename... Rest>
struct StateTraits<std::unordered_multiset<Key, Rest...>>
    : detail::SetTraits<std::unordered_multiset<Key, Rest...>> {};

template <detail::HasTraits Item, typename Allocator>
struct StateTraits<std::forward_list<Item, Allocator>> : detail::ForVariables {
  static State state(std::forward_list<Item, Allocator>& items) {
    const auto accept = [&items](const State& saved) {
      const std::vector<State> sources = detail::list_items(saved);
      std::vector<detail::Assignment> steps;
      const auto last = std::make_shared<decltype(items.begin())>(items.before_begin());
      const auto append = [&items, last](auto&&... arguments) -> Item& {
        return *(*last = items.emplace_after(*last, std::move(arguments)...));
      };
      auto live = items.begin();
      for (const State& source : sources) {
        const std::string name = std::to_string(steps.size());
        steps.push_back(live == items.end()
                            ? detail::fit_new<Item>(source, name, append)
                            : detail::fit(detail::refer_to(*(*last = live++)), source, name));
      }
      return detail::all_of(std::move(steps),
                            [&items, last] { items.erase_after(*last, items.end()); });
    };
    return detail::unnamed_items(items, detail::refer_to<Item>, accept);
  }
};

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

  using First = std::variant_alternative_t<0, Variant>;

  static Variant make()
    requires detail::kHasMake<First>
  {
    return Variant(std::in_place_index<0>, detail::made<First>());
  }

  static State state(Variant& variant) {
    return detail::variable(std::bind_front(current, std::ref(variant)),
                            std::bind_front(accept, std::ref(variant)));
  }

 private:
  template <size_t kIndex>
  static detail::Assignment become(Variant& variant, const State& saved) {
    return detail::fit_new<std::variant_alternative_t<kIndex, Variant>>(
        saved, std::to_string(kIndex), [&variant](auto&&... arguments) -> auto& {
          return variant.template emplace<kIndex>(std::move(arguments)...);
        });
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
    constexpr auto kBecomings = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array{&become<kIndex>...};
    }(std::index_sequence_for<Alternatives...>());
    return kBecomings[index](variant, items[0].second);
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
