// What a State shares with the program, and what its pointers share with each other.
#pragma once

#include <typeindex>

#include "adapters/describer.h"

namespace torchcairn {

// `inside`, which refers to what `owner` keeps. `uses` counts the owners of that. With
// `has_variable`, describing it fails once all of the program's own have let go.
State shared_with_program(State inside, std::shared_ptr<const void> owner,
                          std::function<size_t()> uses, bool has_variable);

// While it lives, detail::find_sharing() on this thread is about one pass over saved state.
class SharingScope {
 public:
  SharingScope();
  ~SharingScope();
  SharingScope(const SharingScope&) = delete;
  SharingScope& operator=(const SharingScope&) = delete;

  detail::Sharing find(const State& saved, const std::type_info& type, std::shared_ptr<void> live);
  void note(const State& saved, const std::type_info& type, std::shared_ptr<void> object);

 private:
  SharingScope* outer_;
  std::map<std::pair<const State::Contents*, std::type_index>, std::shared_ptr<void>> objects_;
  std::map<std::pair<const void*, std::type_index>, State> sources_;
};

}  // namespace torchcairn
