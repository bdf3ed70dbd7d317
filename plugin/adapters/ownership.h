// What a State shares with the program, and what its pointers share with each other.
#pragma once

#include <typeindex>

#include "adapters/describer.h"

namespace torchcairn {

// `inside`, which refers to what `owner` keeps. `uses` counts the owners of that. With
// `has_variable`, describing it fails once all of the program's own have let go.
State shared_with_program(State inside, std::shared_ptr<const void> owner,
                          std::function<size_t()> uses, bool has_variable);

// While it lives, detail::fit() on this thread is part of one pass over saved state.
class FittingPass {
 public:
  FittingPass(bool is_trial, bool casts);
  ~FittingPass();
  FittingPass(const FittingPass&) = delete;
  FittingPass& operator=(const FittingPass&) = delete;

  static FittingPass& current();

  bool is_trial() const { return is_trial_; }
  bool casts() const { return casts_; }
  // A module draws its first weights as it is made, which a trial has to undo.
  void note_new_module() { has_made_modules_ = true; }

  detail::Sharing find(const State& saved, const std::type_info& type, std::shared_ptr<void> live);
  void note(const State& saved, const std::type_info& type, std::shared_ptr<void> object);

 private:
  using SavedObject = std::tuple<const State::Contents*, VertexId, std::type_index>;
  static SavedObject identity_of(const State& saved, const std::type_info& type);

  FittingPass* outer_;
  bool is_trial_;
  bool casts_;
  bool has_made_modules_ = false;
  at::Tensor generator_state_;  // From before a trial.
  std::map<SavedObject, std::shared_ptr<void>> objects_;
  std::map<std::pair<const void*, std::type_index>, State> sources_;
};

}  // namespace torchcairn
