// torch::optim, in the form that Python's optimizers of the same names are stored in.
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "adapters/archives.h"
#include "base/text.h"

namespace torchcairn {
namespace {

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

// A field as it is stored. Nothing for one that Python would not have.
struct Writer {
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
struct Reader {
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

// Returns what no field has a place for.
State::Items read_fields(const State& saved, const Fields& fields) {
  State::Items unknown;
  for (const auto& [name, item] : saved.items()) {
    const auto field = std::ranges::find(fields, name, &Fields::value_type::first);
    if (field == fields.end()) {
      unknown.emplace_back(name, item);
      continue;
    }
    try {
      std::visit(Reader{item}, field->second);
    } catch (const CheckpointError& error) {
      throw MismatchError(formatted("for {}, {}", quote(name), error.message()));
    }
  }
  return unknown;
}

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

// For each group, the entries that it has only in Python, such as a scheduler's initial_lr.
using CarriedOptions = std::map<size_t, State::Items>;

// What the stock optimizers' save() writes.
bool is_stock_entry(const ArchiveEntries& all, std::string_view name) {
  return (name == "pytorch_version" || name == "state" || name == "param_groups") &&
         std::ranges::count(all, "pytorch_version", &ArchiveEntries::value_type::first) > 0;
}

ArchiveEntries optimizer_entries(const optim::Optimizer& optimizer, const std::string& key) {
  return entries_written_by([&](OutputArchive& archive) { optimizer.save(archive); }, key);
}

void add_subclass_archive(Describer& describer, NodeId node, const std::string& key,
                          optim::Optimizer& optimizer) {
  const ArchiveEntries entries = optimizer_entries(optimizer, key);
  State::Items added;
  for (const auto& [name, entry] : entries) {
    if (!is_stock_entry(entries, name))
      added.emplace_back(name, entry_state(entry, join_keys(key, name)));
  }
  const auto accept = [&optimizer, key](const State& saved) -> Assignment {
    const auto archive = std::make_shared<OutputArchive>();
    for (const auto& [name, item] : saved.items()) write_entry(*archive, name, item);
    return [&optimizer, key, archive] {
      const ArchiveEntries restored = optimizer_entries(optimizer, key);
      for (const auto& [name, entry] : restored) {
        if (is_stock_entry(restored, name)) archive->write(name, entry);
      }
      InputArchive input = input_from(*archive);
      optimizer.load(input);
    };
  };
  add_additions(describer, node, key, archive_state(std::move(added)), accept);
}

// One of the user's own. Nothing says which parameter each of its tensors belongs to.
NodeId describe_by_archive(Describer& describer, const std::string& key,
                           optim::Optimizer& optimizer) {
  const ArchiveEntries entries = optimizer_entries(optimizer, key);
  if (entries.empty()) {
    with_key(UnsupportedError("it is not one of torch::optim's optimizers, and its save() writes "
                              "nothing. Give it save() and load(), or make it Stateful"),
             key);
  }
  describer.do_last([&describer, &optimizer, key] {
    for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      if (std::ranges::none_of(group.params(),
                               [&](const at::Tensor& it) { return !!describer.sharding_of(it); }))
        continue;
      with_key(UnsupportedError("its parameters are shards, and its archive does not say how its "
                                "own tensors are. Make it Stateful"),
               key);
    }
  });
  return add_archive(describer, entries, key,
                     [&optimizer](InputArchive& archive) { optimizer.load(archive); });
}

class OptimizerAdapter {
 public:
  OptimizerAdapter(optim::Optimizer& optimizer, std::string key, const Algorithm& algorithm,
                   std::shared_ptr<CarriedOptions> carried)
      : optimizer_(optimizer),
        key_(std::move(key)),
        algorithm_(algorithm),
        carried_(std::move(carried)) {}

  NodeId describe(Describer& describer) const {
    Value::List declared;
    for (const auto& [name, field] : options_of(optimizer_.defaults())) declared.emplace_back(name);
    const NodeId node =
        describer.graph().add({.kind = NodeKind::kOptimizer,
                               .value = Value::list(std::move(declared)),
                               .type_name = formatted("torch.optim.{}", algorithm_.python_name)});
    describer.add_target(node, std::bind_front(&OptimizerAdapter::accept, *this));
    // By then the rest of the state has said which parameters are shards.
    describer.do_last([&describer, node, self = *this] {
      describer.graph().link(node, "state", self.describe_state(describer));
      describer.graph().link(node, "param_groups", self.describe_groups(describer));
      if (typeid(self.optimizer_) != self.algorithm_.type)
        add_subclass_archive(describer, node, self.key_, self.optimizer_);
    });
    return node;
  }

 private:
  Fields options_of(optim::OptimizerOptions& options) const {
    Fields fields = algorithm_.options(options);
    fields.emplace_back("maximize", Always{false});
    return fields;
  }

  // Each with its group.
  std::vector<std::pair<at::Tensor, optim::OptimizerParamGroup*>> parameters() const {
    std::vector<std::pair<at::Tensor, optim::OptimizerParamGroup*>> all;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      for (const at::Tensor& parameter : group.params()) all.emplace_back(parameter, &group);
    }
    return all;
  }

  NodeId describe_groups(Describer& describer) const {
    Graph& graph = describer.graph();
    const NodeId groups = graph.add({.kind = NodeKind::kList});
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      const size_t number = graph.nodes[groups].children.size();
      const NodeId node = graph.add({.kind = NodeKind::kDict});
      const NodeId list = graph.add({.kind = NodeKind::kList});
      graph.link(groups, number, node);
      graph.link(node, "params", list);
      for (size_t i = 0; i < group.params().size(); ++i) {
        const std::string key = join_keys(key_, formatted("param_groups.{}.params.{}", number, i));
        graph.link(list, i, describer.add_tensor(group.params()[i], key, {.steady = true}));
      }
      for (const auto& [name, field] : options_of(group.options())) {
        graph.link(node, name,
                   graph.add({.value = std::visit(Writer(), field)->value(),
                              .traits = {.fixed = std::holds_alternative<Always>(field)}}));
      }
      const auto carried = carried_->find(number);
      if (carried == carried_->end()) continue;
      const std::string key = join_keys(key_, formatted("param_groups.{}", number));
      for (const auto& [name, item] : describer.carry(carried->second, key))
        graph.link(node, name, describer.visit(item, join_keys(key, name)));
    }
    return groups;
  }

  NodeId describe_state(Describer& describer) const {
    const NodeId state = describer.graph().add({.kind = NodeKind::kDict});
    const auto all = parameters();
    for (size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& parameter = all[i].first;
      if (describer.sharding_of(parameter) && dynamic_cast<optim::LBFGS*>(&optimizer_) != nullptr) {
        with_key(UnsupportedError("L-BFGS has one flat history, which cannot be sharded like its "
                                  "parameters. Put the optimizer in per_rank() without them"),
                 key_);
      }
      const auto slots = optimizer_.state().find(parameter.unsafeGetTensorImpl());
      const bool has_slots = slots != optimizer_.state().end() && slots->second;
      // SGD hides its writes to a parameter, but not those to its momentum, which come first.
      const bool is_sgd = dynamic_cast<optim::SGD*>(&optimizer_) != nullptr;
      describer.note_stepped(parameter,
                             typeid(optimizer_) == algorithm_.type && (!is_sgd || has_slots));
      if (!has_slots) continue;
      describer.graph().link(state, i,
                             describe_slots(describer, *slots->second, parameter,
                                            join_keys(key_, formatted("state.{}", i))));
    }
    return state;
  }

  NodeId describe_slots(Describer& describer, optim::OptimizerParamState& slots,
                        const at::Tensor& parameter, const std::string& key) const {
    if (typeid(slots) != algorithm_.slots_type) {
      with_key(
          UnsupportedError(
              "it is not of the class that the stock optimizer keeps. Make the optimizer Stateful"),
          key);
    }
    const NodeId node = describer.graph().add({.kind = NodeKind::kDict});
    for (const auto& [name, field] : algorithm_.slots(slots)) {
      const std::optional<State> slot = std::visit(Writer(), field);
      if (!slot) continue;
      const bool is_elementwise = slot->is_tensor() && !std::holds_alternative<Step>(field);
      const NodeId child =
          is_elementwise ? describer.add_tensor(slot->tensor(), join_keys(key, name),
                                                {.steady = true}, describer.sharding_of(parameter))
                         : describer.visit(*slot, join_keys(key, name));
      describer.graph().link(node, name, child);
    }
    return node;
  }

  // Null if there are none.
  SlotsPointer read_slots(const State& saved) const {
    SlotsPointer slots = algorithm_.make_slots();
    const Fields fields = algorithm_.slots(*slots);
    if (const auto unknown = read_fields(saved, fields); !unknown.empty())
      throw MismatchError(formatted("the live optimizer keeps no {}", quote(unknown[0].first)));
    const auto is_set = [&](const auto& field) {
      return saved.contains(field.first) && std::visit(Writer(), field.second);
    };
    if (std::ranges::none_of(fields, is_set)) return nullptr;
    for (const auto& field : fields) {
      const bool is_needed = std::holds_alternative<Required>(field.second) ||
                             std::holds_alternative<Step>(field.second);
      if (is_needed && !is_set(field))
        throw MismatchError(formatted("the saved optimizer has no {}", quote(field.first)));
    }
    return slots;
  }

  Assignment accept(const State& saved) const {
    for (const auto& [number, options] : saved["param_groups"].items())
      read_fields(options, options_of(*optimizer_.defaults().clone()));
    for (const auto& [name, slots] : saved["state"].items()) {
      if (!parse_int(name))
        throw MismatchError(formatted("the live optimizer keeps no {}", quote(name)));
      read_slots(slots);
    }
    return [self = *this, saved] {
      self.install_options(saved["param_groups"]);
      self.install_state(saved["state"]);
    };
  }

  void install_options(const State& saved) const {
    for (size_t i = 0; i < optimizer_.param_groups().size(); ++i)
      (*carried_)[i] = read_fields(saved[i], options_of(optimizer_.param_groups()[i].options()));
  }

  void install_state(const State& saved) const {
    const auto all = parameters();
    for (const auto& [position, saved_slots] : saved.items()) {
      const auto& [parameter, group] = all.at(parse_int(position).value_or(-1));
      SlotsPointer slots = read_slots(saved_slots);
      // Adagrad alone makes its state when it is built, and not at the first step.
      if (auto* adagrad = dynamic_cast<optim::AdagradOptions*>(&group->options());
          adagrad && !slots) {
        auto fresh = std::make_unique<optim::AdagradParamState>();
        fresh->sum(at::full_like(parameter.detach(), adagrad->initial_accumulator_value()));
        slots = std::move(fresh);
      }
      if (slots) {
        optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(slots);
      } else {
        optimizer_.state().erase(parameter.unsafeGetTensorImpl());
      }
    }
  }

  optim::Optimizer& optimizer_;
  std::string key_;
  const Algorithm& algorithm_;
  std::shared_ptr<CarriedOptions> carried_;
};

}  // namespace

State::State(torch::optim::Optimizer& optimizer)
    : State(live_object([&optimizer, carried = std::make_shared<CarriedOptions>()](
                            Describer& describer, const std::string& key) {
        for (const Algorithm& known : kAlgorithms) {
          if (known.is_used_by(optimizer))
            return OptimizerAdapter(optimizer, key, known, carried).describe(describer);
        }
        return describe_by_archive(describer, key, optimizer);
      })) {}

}  // namespace torchcairn
