#include "adapters/script_writes.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

#include <unordered_map>
#include <unordered_set>

namespace torchcairn {
namespace {

namespace jit = torch::jit;

bool can_change(const c10::Type& type) {
  if (type.is_module()) return false;
  constexpr std::array kMutable = {c10::TypeKind::TensorType,    c10::TypeKind::ListType,
                                   c10::TypeKind::DictType,      c10::TypeKind::ClassType,
                                   c10::TypeKind::InterfaceType, c10::TypeKind::AnyType};
  return std::ranges::count(kMutable, type.kind()) > 0 ||
         std::ranges::any_of(type.containedTypes(), [](const auto& it) { return can_change(*it); });
}

// No schema says that a draw changes one.
bool holds_generator(const c10::Type& type) {
  return type.kind() == c10::TypeKind::GeneratorType ||
         (!type.is_module() && std::ranges::any_of(type.containedTypes(), [](const auto& it) {
           return holds_generator(*it);
         }));
}

std::shared_ptr<jit::Graph> graph_of(jit::Function* function) {
  auto* const compiled = function != nullptr ? jit::tryToGraphFunction(*function) : nullptr;
  return compiled != nullptr ? compiled->graph() : nullptr;
}

// The graph that a call or a fork runs, if that is known, and how many of the node's inputs come
// before its arguments.
std::pair<std::shared_ptr<jit::Graph>, size_t> callee_of(const jit::Node& node) {
  if (node.kind() == c10::prim::CallFunction)
    return {graph_of(node.input(0)->type()->expectRef<c10::FunctionType>().function()), 1};
  if (node.kind() == c10::prim::CallMethod) {
    const auto* owner = node.input(0)->type()->castRaw<c10::ClassType>();
    return {owner != nullptr ? graph_of(owner->findMethod(node.s(c10::attr::name))) : nullptr, 0};
  }
  return {node.hasAttribute(c10::attr::Subgraph) ? node.g(c10::attr::Subgraph) : nullptr, 0};
}

// Follows a value to all that may be it or a part of it. Where it cannot tell, it says yes.
class WriteFinder {
 public:
  // For each graph, the nodes that call it.
  using Calls = std::unordered_multimap<const jit::Graph*, const jit::Node*>;

  explicit WriteFinder(const Calls& calls) : calls_(calls) {}

  bool is_written(const jit::Value* value) {
    return can_change(*value->type()) && seen_.insert(value).second &&
           std::ranges::any_of(value->uses(), [this](const jit::Use& use) { return writes(use); });
  }

 private:
  bool any_written(const auto& values) {
    return std::ranges::any_of(values, [this](const jit::Value* it) { return is_written(it); });
  }

  // What goes into a loop, or comes out of a block, may be any of these.
  bool flows_through(const jit::Node& node) {
    return any_written(node.outputs()) ||
           std::ranges::any_of(node.blocks(),
                               [this](const jit::Block* it) { return any_written(it->inputs()); });
  }

  bool flows_out(const jit::Block& block) {
    if (block.owningNode() != nullptr) return flows_through(*block.owningNode());
    const auto [first, end] = calls_.equal_range(block.owningGraph());
    return std::any_of(first, end,
                       [this](const auto& call) { return flows_through(*call.second); });
  }

  bool writes(const jit::Use& use) {
    const jit::Node& node = *use.user;
    if (node.kind() == c10::prim::Return) return flows_out(*node.owningBlock());
    if (const auto [callee, skipped] = callee_of(node); callee)
      return is_written(callee->inputs().at(use.offset - skipped));
    if (node.kind() == c10::prim::SetAttr || node.kind() == c10::prim::PythonOp ||
        node.kind() == c10::prim::CallMethod)
      return true;
    const c10::FunctionSchema* schema = node.maybeSchema();
    if (schema == nullptr || use.offset >= schema->arguments().size()) return flows_through(node);
    const c10::Argument& argument = schema->arguments()[use.offset];
    const c10::AliasInfo* alias = argument.alias_info();
    // The norms' schemas do not say that they update their statistics.
    if ((alias != nullptr && alias->isWrite()) || argument.name().starts_with("running_"))
      return true;
    const auto& parts = node.input(use.offset)->type()->containedTypes();
    const bool has_parts =
        std::ranges::any_of(parts, [](const auto& it) { return can_change(*it); });
    return (alias != nullptr || has_parts) && flows_through(node);
  }

  const Calls& calls_;
  std::unordered_set<const jit::Value*> seen_;
};

// All that the methods of a module do with the attributes of modules.
struct AttributeUses {
  void add(const c10::ClassType& module) {
    if (!seen.insert(&module).second) return;
    for (const auto* functions :
         {&module.methods(), &module.getForwardHooks(), &module.getForwardPreHooks()}) {
      for (jit::Function* function : *functions) {
        if (function->name() != "__setstate__") add(graph_of(function));
      }
    }
    for (const c10::ClassAttribute& attribute : module.getAttributes()) {
      const auto* inner = attribute.getType()->castRaw<c10::ClassType>();
      if (inner != nullptr && inner->is_module()) add(*inner);
    }
  }

  void add(const std::shared_ptr<jit::Graph>& graph) {
    if (graph && seen.insert(graph.get()).second) add(*graph->block());
  }

  void add(const jit::Block& block) {
    for (const jit::Node* node : block.nodes()) {
      if (node->kind() == c10::prim::GetAttr || node->kind() == c10::prim::SetAttr)
        nodes.push_back(node);
      if (const std::shared_ptr<jit::Graph> callee = callee_of(*node).first) {
        calls.emplace(callee.get(), node);
        add(callee);
      }
      for (const jit::Block* inner : node->blocks()) add(*inner);
    }
  }

  std::unordered_set<const void*> seen;
  std::vector<const jit::Node*> nodes;
  WriteFinder::Calls calls;
};

}  // namespace

ScriptWrites::ScriptWrites(const c10::ClassType& module) {
  AttributeUses uses;
  uses.add(module);
  for (const jit::Node* node : uses.nodes) {
    const auto* owner = node->input(0)->type()->castRaw<c10::ClassType>();
    if (owner == nullptr || !owner->is_module()) continue;
    const std::string& name = node->s(c10::attr::name);
    if (node->kind() == c10::prim::SetAttr) {
      const c10::FunctionSchema* source = node->input(1)->node()->maybeSchema();
      (source != nullptr && source->is_mutable() ? changed_ : replaced_).emplace(owner, name);
    } else if (const std::optional<size_t> slot = owner->findAttributeSlot(name);
               slot && !owner->is_parameter(*slot) && !owner->is_buffer(*slot) &&
               (holds_generator(*node->output()->type()) ||
                WriteFinder(uses.calls).is_written(node->output()))) {
      changed_.emplace(owner, name);
    }
  }
}

}  // namespace torchcairn
