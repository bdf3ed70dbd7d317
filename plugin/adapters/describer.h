// From a State to the live graph, and from a restore's results back to the State's objects.
#pragma once

#include <set>

#include "adapters/tensors.h"
#include "torchcairn/state.h"

namespace torchcairn {

class Describer;

// Either a live object that describes itself, or data.
struct State::Contents {
  using Describe = std::function<NodeId(Describer&, const std::string& key)>;

  Describe describe{};
  std::shared_ptr<const void> owner{};

  Node node{.kind = NodeKind::kDict};  // Its edges name the children, in order.
  std::vector<State> children{};
  at::Tensor tensor{};
};

inline State live_object(State::Contents::Describe describe) {
  return State::of({.describe = std::move(describe)});
}

// Converts what was saved for a live object, changing nothing, and returns the assignment. Throws
// CheckpointError to refuse it. It is tried first with stand-ins for the tensors.
using Assignment = std::function<void()>;
using Accept = std::function<Assignment(const State& saved)>;

struct Description {
  LiveState live;
  std::unordered_map<NodeId, Accept> targets;
  std::vector<std::function<void(Status&)>> reviews;  // They amend what matching has found.
  std::vector<Assignment> endings;                    // These run when all has been applied.
};

// kLook is as for a save, but no tensor will be copied.
enum class Purpose : uint8_t { kSave, kRestore, kLook };

Description describe(const State& state, Purpose purpose);

// Each method that adds a node adds it before any of its children, so that the root comes first.
class Describer {
 public:
  Graph& graph() { return result_.live.graph; }
  bool is_restoring() const { return purpose_ == Purpose::kRestore; }

  NodeId visit(const State& state, const std::string& key);

  NodeId add_tensor(const at::Tensor& tensor, const std::string& key, TensorTraits traits = {},
                    std::shared_ptr<const Sharding> sharding = nullptr);
  // A module is the flat dict of its parameters and buffers.
  NodeId add_module(std::string type_name);
  void add_module_entry(NodeId module, const std::string& key, const std::string& name,
                        const at::Tensor& tensor, bool is_parameter);
  // Adds something that holds `current`, and is handed what was saved as new objects.
  NodeId add_receiver(const State& current, const std::string& key, Accept accept,
                      NodeTraits traits = {});
  void add_target(NodeId node, Accept accept) { result_.targets.emplace(node, std::move(accept)); }
  void add_review(std::function<void(Status&)> review) {
    result_.reviews.push_back(std::move(review));
  }
  void add_ending(Assignment ending) { result_.endings.push_back(std::move(ending)); }

  // Says that an optimizer's step changes this parameter, and whether a snapshot would notice that.
  // Only then may it be copied in the background.
  void note_stepped(const at::Tensor& parameter, bool is_noticed);

  // Of what an earlier restore found below `key` and had no place for, that which is to be
  // described now. The checkpoint will list it.
  State::Items carry(const State::Items& items, const std::string& key);

  // Describing fails unless each object that is expected is noted too, before or after.
  void expect_stateful(const Stateful& object, const std::string& key);
  void note_stateful(const Stateful& object) { statefuls_.insert(&object); }

  // Visits `state`, taking the tensors with these keys within it as shards.
  NodeId visit_sharded(const State& state, const std::string& key,
                       const std::map<std::string, Shard>& shards);
  // Null for a whole tensor. Sure to be known only in work that is done last.
  std::shared_ptr<const Sharding> sharding_of(const at::Tensor& tensor) const;
  void do_last(std::function<void()> work) { last_.push_back(std::move(work)); }

 private:
  friend Description describe(const State& state, Purpose purpose);
  explicit Describer(Purpose purpose) : purpose_(purpose) {}

  void list_carried();
  void settle_steadiness();

  Purpose purpose_;
  NodeId add_contents(const State& state, const std::string& key);

  Description result_;
  size_t depth_ = 0;  // Of visit().
  TensorAdder adder_{result_.live, /*will_copy=*/purpose_ != Purpose::kLook};
  std::map<std::string, const Shard*> unmet_shards_;
  std::unordered_map<const void*, std::shared_ptr<const Sharding>> shardings_;
  std::set<const Stateful*> statefuls_;
  std::set<const void*> module_entries_;           // They can be given memory.
  std::unordered_map<const void*, bool> stepped_;  // With whether each such step is noticed.
  std::vector<TensorId> trained_;
  Value::List carried_;
  std::vector<std::function<void()>> last_;
};

// Why a state with more than kMaxNodes is refused.
std::string too_many_nodes();

// Turns parts of a saved graph into States, keeping what they share.
class Rebuilder {
 public:
  // `live` builds what a restore's results keep of the live graph.
  Rebuilder(const Graph& graph, std::function<at::Tensor(TensorId)> tensor_at,
            Rebuilder* live = nullptr)
      : graph_(graph), tensor_at_(std::move(tensor_at)), live_(live) {}

  State build(NodeId id, size_t depth = 0);

 private:
  const Graph& graph_;
  std::function<at::Tensor(TensorId)> tensor_at_;
  Rebuilder* live_;
  std::unordered_map<NodeId, State> built_;
};

}  // namespace torchcairn
