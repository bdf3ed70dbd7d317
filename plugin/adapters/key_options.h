// The keys that a C++ caller's options choose.
#pragma once

#include <algorithm>

#include "graph/choice.h"
#include "torchcairn/errors.h"
#include "torchcairn/options.h"

namespace torchcairn {

// Of RestoreOptions, LoadOptions or ConvertOptions.
template <typename Options>
KeyChoice key_choice_in(const Options& options) {
  const auto for_each_key = [](const auto& function) {
    using Answers = std::vector<decltype(function(""))>;
    std::function<Answers(const KeyFunctions::Keys&)> for_all;
    if (!function) return for_all;
    return for_all = [function](const KeyFunctions::Keys& keys) {
      Answers answers;
      std::ranges::transform(keys, std::back_inserter(answers), function);
      return answers;
    };
  };
  if ((options.select_if && !options.select.empty()) ||
      (options.rename_with && !options.rename.empty()))
    throw InvalidArgumentError("pass select or select_if, and rename or rename_with, but not both");
  const auto has_wildcard = [](const std::string& key) {
    return key.find_first_of("*?[") != std::string::npos;
  };
  return {options.select,
          options.exclude,
          options.rename,
          {for_each_key(options.select_if), for_each_key(options.exclude_if),
           for_each_key(options.rename_with)},
          std::ranges::any_of(options.select, has_wildcard) ||
              std::ranges::any_of(options.exclude, has_wildcard) ||
              std::ranges::any_of(std::views::keys(options.rename), has_wildcard)};
}

}  // namespace torchcairn
