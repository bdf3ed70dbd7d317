#include "adapters/algorithms.h"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "base/text.h"

namespace torchcairn::algorithms {
namespace {

Fields fields_of(optim::SGDOptions& o) {
  return {{"lr", &o.lr()},
          {"momentum", &o.momentum()},
          {"dampening", &o.dampening()},
          {"weight_decay", &o.weight_decay()},
          {"nesterov", &o.nesterov()}};
}

Fields fields_of(optim::SGDParamState& s) { return {{"momentum_buffer", &s.momentum_buffer()}}; }

template <typename Options>
  requires requires(Options o) { o.amsgrad(); }
Fields fields_of(Options& o) {
  return {{"lr", &o.lr()},
          {"betas", &o.betas()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"amsgrad", &o.amsgrad()},
          {"decoupled_weight_decay", Always{std::same_as<Options, optim::AdamWOptions>}}};
}

template <typename Slots>
  requires requires(Slots s) { s.exp_avg(); }
Fields fields_of(Slots& s) {
  return {{"step", Step{s.step()}},
          {"exp_avg", Required{s.exp_avg()}},
          {"exp_avg_sq", Required{s.exp_avg_sq()}},
          {"max_exp_avg_sq", &s.max_exp_avg_sq()}};
}

Fields fields_of(optim::RMSpropOptions& o) {
  return {{"lr", &o.lr()},   {"momentum", &o.momentum()}, {"alpha", &o.alpha()},
          {"eps", &o.eps()}, {"centered", &o.centered()}, {"weight_decay", &o.weight_decay()}};
}

Fields fields_of(optim::RMSpropParamState& s) {
  return {{"step", Step{s.step()}},
          {"square_avg", Required{s.square_avg()}},
          {"momentum_buffer", &s.momentum_buffer()},
          {"grad_avg", &s.grad_avg()}};
}

Fields fields_of(optim::AdagradOptions& o) {
  return {{"lr", &o.lr()},
          {"lr_decay", &o.lr_decay()},
          {"eps", &o.eps()},
          {"weight_decay", &o.weight_decay()},
          {"initial_accumulator_value", &o.initial_accumulator_value()}};
}

Fields fields_of(optim::AdagradParamState& s) {
  return {{"step", Step{s.step()}}, {"sum", Required{s.sum()}}};
}

Fields fields_of(optim::LBFGSOptions& o) {
  return {{"lr", &o.lr()},
          {"max_iter", &o.max_iter()},
          {"max_eval", &o.max_eval()},
          {"tolerance_grad", &o.tolerance_grad()},
          {"tolerance_change", &o.tolerance_change()},
          {"history_size", &o.history_size()},
          {"line_search_fn", &o.line_search_fn()}};
}

Fields fields_of(optim::LBFGSParamState& s) {
  return {{"func_evals", &s.func_evals()},
          {"n_iter", &s.n_iter()},
          {"al", &s.al()},
          {"d", &s.d()},
          {"t", &s.t()},
          {"old_dirs", &s.old_dirs()},
          {"old_stps", &s.old_stps()},
          {"ro", &s.ro()},
          {"H_diag", Scale{s.H_diag()}},
          {"prev_flat_grad", &s.prev_flat_grad()},
          {"prev_loss", &s.prev_loss()}};
}

struct FieldWriter {
  using Stored = std::optional<State>;

  Stored operator()(Always option) const { return State(std::as_const(option.value)); }
  Stored operator()(Step step) const {
    constexpr int64_t kExactInFloat = int64_t{1} << 24;
    return at::scalar_tensor(step.count, step.count <= kExactInFloat ? at::kFloat : at::kDouble);
  }
  Stored operator()(Required slot) const { return (*this)(&slot.tensor); }
  Stored operator()(Scale scale) const {
    if (!scale.tensor.defined() || scale.tensor.is_floating_point()) return (*this)(&scale.tensor);
    return State(scale.tensor.item<int64_t>());
  }
  Stored operator()(Plain auto* plain) const { return State(std::as_const(*plain)); }
  Stored operator()(Betas* betas) const {
    return State(Value::tuple({std::get<0>(*betas), std::get<1>(*betas)}));
  }
  Stored operator()(at::Tensor* tensor) const {
    return tensor->defined() ? Stored(State(*tensor)) : std::nullopt;
  }
  Stored operator()(std::deque<at::Tensor>* tensors) const { return list(*tensors); }
  Stored operator()(std::optional<std::vector<at::Tensor>>* tensors) const {
    return *tensors ? Stored(list(**tensors)) : std::nullopt;
  }

  static State list(const auto& tensors) {
    std::vector<State> items;
    for (const at::Tensor& tensor : tensors)
      items.push_back(tensor.defined() ? State(tensor) : State(Value()));
    return State::list(std::move(items));
  }
};

// Sets a field to what was saved.
struct FieldReader {
  const State& saved;

  void operator()(Always /*checked by matching*/) const {}
  void operator()(Step step) const { step.count = static_cast<int64_t>(number(saved)); }
  void operator()(Required slot) const { slot.tensor = saved.tensor(); }
  void operator()(Scale scale) const {
    if (saved.is_tensor()) {
      scale.tensor = saved.tensor();
    } else if (const Value value = saved.value(); value.kind() == Value::Kind::kInt) {
      scale.tensor = at::scalar_tensor(value.as_int(), at::kLong);
    } else {
      scale.tensor = at::scalar_tensor(value.as_double(), at::kDouble);
    }
  }
  template <Plain T>
  void operator()(T* plain) const {
    *plain = saved.as<T>();
  }
  void operator()(double* field) const { *field = number(saved); }
  void operator()(Betas* betas) const { *betas = {number(saved[0]), number(saved[1])}; }
  void operator()(at::Tensor* field) const { *field = tensor(saved); }
  void operator()(std::deque<at::Tensor>* tensors) const {
    for (const auto& [name, item] : saved.items()) tensors->push_back(item.tensor());
  }
  void operator()(std::optional<std::vector<at::Tensor>>* tensors) const {
    tensors->emplace();
    for (const auto& [name, item] : saved.items()) (*tensors)->push_back(tensor(item));
  }

  static double number(const State& state) {
    return state.is_tensor() ? state.tensor().item<double>() : state.as<double>();
  }
  static at::Tensor tensor(const State& state) {
    return !state.is_tensor() && state.value().is_none() ? at::Tensor() : state.tensor();
  }
};

template <typename Derived, typename Base>
Fields fields_as(Base& base) {
  if (auto* derived = dynamic_cast<Derived*>(&base)) return fields_of(*derived);
  throw UnsupportedError("an optimizer holds the options or the state of another optimizer");
}

template <typename Optimizer, typename Options, typename Slots>
constexpr Algorithm algorithm(std::string_view python_name) {
  return {
      python_name,
      typeid(Optimizer),
      typeid(Slots),
      [](const optim::Optimizer& any) { return dynamic_cast<const Optimizer*>(&any) != nullptr; },
      fields_as<Options, optim::OptimizerOptions>,
      fields_as<Slots, optim::OptimizerParamState>,
      []() -> SlotsPointer { return std::make_unique<Slots>(); }};
}

constexpr std::array kAlgorithms = {
    algorithm<optim::SGD, optim::SGDOptions, optim::SGDParamState>("sgd.SGD"),
    algorithm<optim::Adam, optim::AdamOptions, optim::AdamParamState>("adam.Adam"),
    algorithm<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>("adamw.AdamW"),
    algorithm<optim::RMSprop, optim::RMSpropOptions, optim::RMSpropParamState>("rmsprop.RMSprop"),
    algorithm<optim::Adagrad, optim::AdagradOptions, optim::AdagradParamState>("adagrad.Adagrad"),
    algorithm<optim::LBFGS, optim::LBFGSOptions, optim::LBFGSParamState>("lbfgs.LBFGS")};

}  // namespace

std::optional<State> stored_field(const Field& field) { return std::visit(FieldWriter(), field); }

State::Items read_fields(const State& saved, const Fields& fields) {
  State::Items unknown;
  for (const auto& [name, item] : saved.items()) {
    const auto field = std::ranges::find(fields, name, &Fields::value_type::first);
    if (field == fields.end()) {
      unknown.emplace_back(name, item);
      continue;
    }
    try {
      std::visit(FieldReader{item}, field->second);
    } catch (const CheckpointError& error) {
      throw MismatchError(formatted("for {}, {}", quote(name), error.message()));
    }
  }
  return unknown;
}

std::span<const Algorithm> known_algorithms() { return kAlgorithms; }

}  // namespace torchcairn::algorithms
