#include <torch/nn/module.h>

#include "adapters/describer.h"

namespace torchcairn {
namespace {

// In the order of Python's state_dict().
void add_entries(Describer& describer, NodeId node, const std::string& key,
                 const torch::nn::Module& module, const std::string& path) {
  if (const auto* stateful = dynamic_cast<const Stateful*>(&module))
    describer.expect_stateful(*stateful, join_keys(key, path));
  for (const auto& entry : module.named_parameters(/*recurse=*/false))
    describer.add_module_entry(node, key, join_keys(path, entry.key()), entry.value(), true);
  for (const auto& entry : module.named_buffers(/*recurse=*/false))
    describer.add_module_entry(node, key, join_keys(path, entry.key()), entry.value(), false);
  for (const auto& child : module.named_children()) {
    if (child.value())
      add_entries(describer, node, key, *child.value(), join_keys(path, child.key()));
  }
}

}  // namespace

State::State(const torch::nn::Module& module)
    : State(live_object([&module](Describer& describer, const std::string& key) {
        const NodeId node = describer.add_module(module.name());
        add_entries(describer, node, key, module, "");
        return node;
      })) {}

}  // namespace torchcairn
