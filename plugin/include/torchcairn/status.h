#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "torchcairn/export.h"

namespace torchcairn {

// What a restore did, as sorted lists of keys. Saved keys appear as they are after renaming.
struct TORCHCAIRN_API Status {
  std::vector<std::string> restored{};
  std::vector<std::string> missing{};     // Live, but not in the checkpoint.
  std::vector<std::string> unused{};      // In the checkpoint, but not live.
  std::vector<std::string> mismatched{};  // In both, but of another kind, shape or dtype.
  std::vector<std::string> pending{};     // Unused keys that a child attached later would get.
  std::vector<std::string> cast{};        // Restored keys whose dtype was converted.
  std::map<std::string, std::string> reasons{};          // For each mismatched key.
  std::map<std::string, std::vector<int64_t>> shapes{};  // Of the missing and unused tensors.

  // Whether nothing is missing, unused or mismatched.
  bool is_complete() const { return missing.empty() && unused.empty() && mismatched.empty(); }

  // Each throws MismatchError with the table of to_string(), unless:
  // the restore is complete;
  const Status& assert_consumed() const;
  // everything live was restored;
  const Status& assert_existing_objects_matched() const;
  // anything at all was restored.
  const Status& assert_nontrivial_match() const;

  // A rename, from a saved prefix to a live one, that would pair up unused and missing keys of
  // the same shapes.
  std::optional<std::pair<std::string, std::string>> suggested_rename() const;

  // A short table.
  std::string to_string() const;

  bool operator==(const Status&) const = default;
};

}  // namespace torchcairn
