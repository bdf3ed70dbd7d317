#include "torchcairn/group.h"

namespace torchcairn {

std::optional<std::vector<std::string>> Group::get_all(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (!contains(key)) return std::nullopt;
  }
  std::vector<std::string> values;
  for (const std::string& key : keys) {
    std::optional<std::string> value = get(key);
    if (!value) return std::nullopt;
    values.push_back(std::move(*value));
  }
  return values;
}

void Group::set_all(const std::vector<std::string>& keys, const std::vector<std::string>& values) {
  for (size_t i = 0; i < keys.size(); ++i) set(keys[i], values[i]);
}

std::optional<std::string> Group::set_if_absent(const std::string& key, const std::string& value) {
  std::optional<std::string> present = get(key);
  if (!present) set(key, value);
  return present;
}

}  // namespace torchcairn
