// What the restore op and the Manager class take and return.
#pragma once

#include "public/library.h"
#include "torchcairn/errors.h"
#include "torchcairn/options.h"
#include "torchcairn/status.h"

namespace torchcairn::ops {

using Renaming = std::optional<c10::Dict<std::string, std::string>>;
using Selecting = std::optional<Keys>;

template <typename Item>
std::map<std::string, Item> to_map(const std::optional<c10::Dict<std::string, Item>>& dict) {
  std::map<std::string, Item> items;
  if (!dict) return items;
  for (const auto& entry : *dict) items.emplace(entry.key(), entry.value());
  return items;
}

// In the options, no keys stand for all. Here that is None, so an empty list is a mistake.
inline Keys to_selection(const Selecting& select) {
  if (select && select->empty())
    throw InvalidArgumentError("select is empty. Name some keys, or leave it out");
  return select.value_or(Keys());
}

inline RestoreOptions restore_options(bool strict, const Selecting& select, const Renaming& rename,
                                      bool cast) {
  return {.strict = strict, .select = to_selection(select), .rename = to_map(rename), .cast = cast};
}

inline std::tuple<Keys, Keys, Keys> shortfalls(const Status& status) {
  return {status.missing, status.unused, status.mismatched};
}

}  // namespace torchcairn::ops
