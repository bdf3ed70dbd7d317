// torch::optim, in the form that Python's optimizers of the same names are stored in.
#include <torch/optim/adagrad.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/sgd.h>

#include "adapters/algorithms.h"
#include "adapters/archives.h"
#include "adapters/sparse.h"
#include "base/text.h"

namespace torchcairn {
namespace {

namespace optim = torch::optim;
using algorithms::Algorithm;
using algorithms::Fields;

// For each group, the entries that it has only in Python, such as a scheduler's initial_lr.
using CarriedOptions = std::vector<std::shared_ptr<State::Items>>;

// What the stock optimizers' save() writes.
bool is_stock_entry(const ArchiveEntries& all, std::string_view name) {
  return (name == "pytorch_version" || name == "state" || name == "param_groups") &&
         std::ranges::count(all, "pytorch_version", &ArchiveEntries::value_type::first) > 0;
}

ArchiveEntries optimizer_entries(const optim::Optimizer& optimizer, const std::string& key) {
  return entries_written_by([&](OutputArchive& archive) { optimizer.save(archive); }, key);
}

void add_subclass_archive(Describer& describer, VertexId vertex, const std::string& key,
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
  add_additions(describer, vertex, key, archive_state(std::move(added)), accept);
}

// One of the user's own. Nothing says which parameter each of its tensors belongs to.
VertexId describe_by_archive(Describer& describer, const std::string& key,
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
                     accept_archive([&optimizer](InputArchive& it) { optimizer.load(it); }));
}

class OptimizerAdapter {
 public:
  OptimizerAdapter(optim::Optimizer& optimizer, std::string key, const Algorithm& algorithm,
                   CarriedOptions carried)
      : optimizer_(optimizer),
        key_(std::move(key)),
        algorithm_(algorithm),
        carried_(std::move(carried)) {}

  VertexId describe(Describer& describer) const {
    Value::List declared;
    for (const auto& [name, field] : options_of(optimizer_.defaults())) declared.emplace_back(name);
    const VertexId vertex =
        describer.graph().add({.kind = VertexKind::kOptimizer,
                               .value = Value::list(std::move(declared)),
                               .type_name = formatted("torch.optim.{}", algorithm_.python_name)});
    describer.add_target(vertex, std::bind_front(&OptimizerAdapter::accept, *this));
    // By then the rest of the state has said which parameters are shards.
    describer.do_last([&describer, vertex, self = *this] {
      describer.graph().link(vertex, "state", self.describe_state(describer));
      describer.graph().link(vertex, "param_groups", self.describe_groups(describer));
      if (typeid(self.optimizer_) != self.algorithm_.type)
        add_subclass_archive(describer, vertex, self.key_, self.optimizer_);
    });
    return vertex;
  }

 private:
  Fields options_of(optim::OptimizerOptions& options) const {
    Fields fields = algorithm_.options(options);
    fields.emplace_back("maximize", algorithms::Always{false});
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

  VertexId describe_groups(Describer& describer) const {
    Graph& graph = describer.graph();
    const VertexId groups = graph.add({.kind = VertexKind::kList});
    std::unordered_map<const void*, VertexId> listed;  // A shared module's parameters come again.
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      const size_t number = graph.vertices[groups].children.size();
      const VertexId vertex = graph.add({.kind = VertexKind::kDict});
      const VertexId list = graph.add({.kind = VertexKind::kList});
      graph.link(groups, number, vertex);
      graph.link(vertex, "params", list);
      for (size_t i = 0; i < group.params().size(); ++i) {
        const std::string key = join_keys(key_, formatted("param_groups.{}.params.{}", number, i));
        const at::Tensor& parameter = group.params()[i];
        if (is_sparse(parameter))
          with_key(UnsupportedError("an optimizer's parameter cannot be sparse in C++"), key);
        const auto [known, is_new] = listed.try_emplace(parameter.unsafeGetTensorImpl());
        if (is_new)
          known->second = describer.add_tensor(parameter, key, {.parameter = true, .steady = true});
        graph.link(list, i, known->second);
      }
      describer.list_keys_in_modules(list, group.params());
      for (const auto& [name, field] : options_of(group.options())) {
        graph.link(vertex, name,
                   graph.add({.value = algorithms::stored_field(field)->value(),
                              .traits = {.role = std::holds_alternative<algorithms::Always>(field)
                                                     ? Role::kFixed
                                                     : Role::kInPlace}}));
      }
      const std::string key = join_keys(key_, formatted("param_groups.{}", number));
      for (const auto& [name, item] : describer.carry(*carried_[number], key))
        graph.link(vertex, name, describer.visit(item, join_keys(key, name)));
    }
    return groups;
  }

  VertexId describe_state(Describer& describer) const {
    const VertexId state = describer.graph().add({.kind = VertexKind::kDict});
    const auto all = parameters();
    std::unordered_set<const void*> seen;
    for (size_t i = 0; i < all.size(); ++i) {
      const at::Tensor& parameter = all[i].first;
      if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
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

  VertexId describe_slots(Describer& describer, optim::OptimizerParamState& slots,
                          const at::Tensor& parameter, const std::string& key) const {
    if (typeid(slots) != algorithm_.slots_type) {
      with_key(
          UnsupportedError(
              "it is not of the class that the stock optimizer keeps. Make the optimizer Stateful"),
          key);
    }
    const VertexId vertex = describer.graph().add({.kind = VertexKind::kDict});
    for (const auto& [name, field] : algorithm_.slots(slots)) {
      const std::optional<State> slot = algorithms::stored_field(field);
      if (!slot) continue;
      const bool is_elementwise =
          slot->is_tensor() && !std::holds_alternative<algorithms::Step>(field);
      const VertexId child =
          is_elementwise ? describer.add_tensor(slot->tensor(), join_keys(key, name),
                                                {.steady = true}, describer.sharding_of(parameter))
                         : describer.visit(*slot, join_keys(key, name));
      describer.graph().link(vertex, name, child);
    }
    return vertex;
  }

  // Null if there are none.
  algorithms::SlotsPointer read_slots(const State& saved) const {
    algorithms::SlotsPointer slots = algorithm_.make_slots();
    const Fields fields = algorithm_.slots(*slots);
    if (const auto unknown = algorithms::read_fields(saved, fields); !unknown.empty())
      throw MismatchError(formatted("the live optimizer keeps no {}", quote(unknown[0].first)));
    const auto is_set = [&](const auto& field) {
      return saved.contains(field.first) && algorithms::stored_field(field.second);
    };
    if (std::ranges::none_of(fields, is_set)) return nullptr;
    for (const auto& field : fields) {
      const bool is_needed = std::holds_alternative<algorithms::Required>(field.second) ||
                             std::holds_alternative<algorithms::Step>(field.second);
      if (is_needed && !is_set(field))
        throw MismatchError(formatted("the saved optimizer has no {}", quote(field.first)));
    }
    return slots;
  }

  Assignment accept(const State& saved) const {
    for (const auto& [number, options] : saved["param_groups"].items())
      algorithms::read_fields(options, options_of(*optimizer_.defaults().clone()));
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
      *carried_[i] =
          algorithms::read_fields(saved[i], options_of(optimizer_.param_groups()[i].options()));
  }

  void install_state(const State& saved) const {
    const auto all = parameters();
    for (const auto& [position, saved_slots] : saved.items()) {
      const auto& [parameter, group] = all.at(parse_int(position).value_or(-1));
      algorithms::SlotsPointer slots = read_slots(saved_slots);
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
  CarriedOptions carried_;
};

}  // namespace

State::State(torch::optim::Optimizer& optimizer)
    : State(live_object([&optimizer](Describer& describer, const std::string& key) {
        CarriedOptions carried;
        for (size_t i = 0; i < optimizer.param_groups().size(); ++i)
          carried.push_back(describer.carrier_at(join_keys(key, formatted("param_groups.{}", i))));
        for (const Algorithm& known : algorithms::known_algorithms()) {
          if (known.is_used_by(optimizer))
            return OptimizerAdapter(optimizer, key, known, carried).describe(describer);
        }
        return describe_by_archive(describer, key, optimizer);
      })) {}

}  // namespace torchcairn
