// The options and slots of each algorithm in torch::optim, under the names that Python gives them.
#pragma once

#include <torch/optim/optimizer.h>

#include <deque>
#include <span>
#include <variant>

#include "torchcairn/traits.h"

namespace torchcairn::algorithms {

namespace optim = torch::optim;

// Fields that Python holds in another form than C++.

// An option that only Python can change.
struct Always {
  bool value;
};
// A 0-dim tensor in Python.
struct Step {
  int64_t& count;
};
// A tensor that no step runs without.
struct Required {
  at::Tensor& tensor;
};
// Starts as the integer 1 in Python.
struct Scale {
  at::Tensor& tensor;
};

using Betas = std::tuple<double, double>;
using Field = std::variant<Always, Step, Required, Scale, bool*, int64_t*, double*, Betas*,
                           std::optional<int64_t>*, std::optional<std::string>*, at::Tensor*,
                           std::deque<at::Tensor>*, std::optional<std::vector<at::Tensor>>*>;
using Fields = std::vector<std::pair<std::string, Field>>;

// A field as it is stored. Nothing for one that Python would not have.
std::optional<State> stored_field(const Field& field);
// Sets the fields to what was saved, and returns what none has a place for.
State::Items read_fields(const State& saved, const Fields& fields);

using SlotsPointer = std::unique_ptr<optim::OptimizerParamState>;

// All that differs between the optimizers.
struct Algorithm {
  std::string_view python_name;
  const std::type_info& type;
  const std::type_info& slots_type;
  bool (*is_used_by)(const optim::Optimizer&);
  Fields (*options)(optim::OptimizerOptions&);
  Fields (*slots)(optim::OptimizerParamState&);
  SlotsPointer (*make_slots)();
};

std::span<const Algorithm> known_algorithms();

}  // namespace torchcairn::algorithms
