#include <torch/nn/module.h>

#include "adapters/archives.h"

namespace torchcairn {
namespace {

using Children = torch::OrderedDict<std::string, std::shared_ptr<torch::nn::Module>>;

// In the order of Python's state_dict().
void add_entries(Describer& describer, VertexId vertex, const std::string& key,
                 const torch::nn::Module& module, const std::string& path) {
  if (const auto* stateful = dynamic_cast<const Stateful*>(&module))
    describer.expect_stateful(*stateful, join_keys(key, path));
  for (const auto& entry : module.named_parameters(/*recurse=*/false))
    describer.add_module_entry(vertex, key, join_keys(path, entry.key()), entry.value(), true);
  for (const auto& entry : module.named_buffers(/*recurse=*/false))
    describer.add_module_entry(vertex, key, join_keys(path, entry.key()), entry.value(), false);
  for (const auto& child : module.named_children()) {
    if (child.value())
      add_entries(describer, vertex, key, *child.value(), join_keys(path, child.key()));
  }
}

const torch::nn::Module* archived_child(const Children& children, const std::string& name) {
  const auto* child = children.find(name);
  return child != nullptr && (*child)->is_serializable() ? child->get() : nullptr;
}

// What the module and those in it have written that Module::save() does not.
State additions_in(const ArchiveEntries& entries, const torch::nn::Module& module,
                   const std::string& key) {
  const auto parameters = module.named_parameters(/*recurse=*/false);
  const auto buffers = module.named_buffers(/*recurse=*/false);
  const Children children = module.named_children();
  State::Items added;
  for (const auto& [name, entry] : entries) {
    const at::Tensor* own = parameters.contains(name) ? parameters.find(name) : buffers.find(name);
    if (own != nullptr && entry.isTensor() && entry.toTensor().is_same(*own)) continue;
    const torch::nn::Module* child = entry.isModule() ? archived_child(children, name) : nullptr;
    if (child == nullptr) {
      added.emplace_back(name, entry_state(entry, join_keys(key, name)));
    } else if (State inner = additions_in(entries_in(entry), *child, join_keys(key, name));
               !inner.items().empty()) {
      added.emplace_back(name, std::move(inner));
    }
  }
  return archive_state(std::move(added));
}

// The archive of the module's present tensors, and of `added`.
void write_with(const State& added, const torch::nn::Module& module, OutputArchive& archive) {
  const Children children = module.named_children();
  const auto is_below = [&](const std::string& name) {
    return archived_child(children, name) != nullptr &&
           (!added.contains(name) || is_archive(added[name]));
  };
  for (const auto& [name, item] : added.items()) {
    if (!is_below(name)) write_entry(archive, name, item);
  }
  for (const auto& tensors : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& entry : tensors) {
      if (!added.contains(entry.key())) archive.write(entry.key(), c10::IValue(entry.value()));
    }
  }
  for (const auto& child : children) {
    if (!is_below(child.key())) continue;
    OutputArchive nested(archive.compilation_unit());
    write_with(added.contains(child.key()) ? added[child.key()] : State(), *child.value(), nested);
    archive.write(child.key(), nested);
  }
}

// Module::save() would crash on it.
bool has_null_inside(const torch::nn::Module& module) {
  return std::ranges::any_of(module.children(),
                             [](const auto& child) { return !child || has_null_inside(*child); });
}

void add_own_archive(Describer& describer, VertexId vertex, const std::string& key,
                     const torch::nn::Module& module) {
  if (has_null_inside(module)) return;
  const ArchiveEntries entries =
      entries_written_by([&](OutputArchive& archive) { module.save(archive); }, key);
  const auto accept = [&module](const State& saved) -> Assignment {
    const auto archive = std::make_shared<OutputArchive>();
    write_with(saved, module, *archive);
    return [&module, archive] {
      InputArchive input = input_from(*archive);
      // NOLINTNEXTLINE(*-const-cast): a restore writes to its tensors too.
      const_cast<torch::nn::Module&>(module).load(input);
    };
  };
  add_additions(describer, vertex, key, additions_in(entries, module, key), accept);
}

}  // namespace

State::State(const torch::nn::Module& module)
    : State(live_object([&module](Describer& describer, const std::string& key) {
        const VertexId vertex = describer.add_module(module.name(), [&module] {
          const_cast<torch::nn::Module&>(module)
              .eval();  // NOLINT(*-const-cast): it is a follower's.
        });
        add_entries(describer, vertex, key, module, "");
        add_own_archive(describer, vertex, key, module);
        return vertex;
      })) {}

}  // namespace torchcairn
