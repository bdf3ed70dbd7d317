// From a State to the live graph, and from a restore's results back to the State's objects.
#pragma once

#include <set>
#include <typeindex>

#include "adapters/tensors.h"
#include "torchcairn/traits.h"

namespace torchcairn {

class Describer;

using detail::Accept;
using detail::Assignment;

// Data, or something live.
//
//   has           describe  now  accept
//   an object        x                    matching restores it where it is, as it does a module
//   a receiver       x              x     it is handed what was saved, as a Stateful is
//   a wrapper                  x          it stands for another State
//   a variable                 x    x     it holds another State, and is handed what was saved
struct State::Contents {
  using Describe = std::function<VertexId(Describer&, const std::string& key)>;

  Describe describe{};
  std::function<State()> now{};
  Accept accept{};
  detail::VariableKind variable_kind = detail::VariableKind::kPlain;
  std::shared_ptr<const void> owner{};
  std::function<bool()> is_stale{};           // Whether the program has let go of `owner`.
  const std::type_info* shared_as = nullptr;  // Of `owner`, if other pointers may lead to it.

  Vertex vertex{.kind = VertexKind::kDict};  // Its edges name the children, in order.
  std::vector<State> children{};
  at::Tensor tensor{};
  TensorTraits tensor_traits{};
  bool is_kept = false;  // In a restore's results: the live state, which needs no assignment.

  // Of the outermost live State: what it carries from a restore to its saves, by keys within it.
  mutable std::shared_ptr<std::map<std::string, State::Items>> carried{};

  bool is_live() const { return describe || now; }
  bool is_object() const { return describe && !accept; }
};

inline State live_object(State::Contents::Describe describe) {
  return State::of({.describe = std::move(describe)});
}

// "a dict", or "the value 3".
std::string found_in(const State& state);

at::Tensor generator_state(at::Generator generator);
void set_generator_state(at::Generator generator, const at::Tensor& state);

// Fails when it is described, where its key is known and the other ranks hear of it.
State unsupported(std::string why);

struct Description {
  LiveState live;
  std::unordered_map<VertexId, Accept> targets;
  std::vector<std::function<void(Status&)>> reviews;  // Each amends what matching has found.
  std::vector<Assignment> endings;                    // Run when all has been applied.
  std::vector<std::function<void()>> evaluators;      // Each puts a module in evaluation mode.
};

// kLook is as for a save, but no tensor will be copied.
enum class Purpose : uint8_t { kSave, kRestore, kLook };

Description describe(const State& state, Purpose purpose);

// Each method that adds a vertex adds it before any of its children, so that the root comes first.
class Describer {
 public:
  Graph& graph() { return result_.live.graph; }
  bool is_restoring() const { return purpose_ == Purpose::kRestore; }

  VertexId visit(const State& state, const std::string& key);

  VertexId add_tensor(const at::Tensor& tensor, const std::string& key, TensorTraits traits = {},
                      std::shared_ptr<const Sharding> sharding = nullptr);
  // A module is the flat dict of its parameters and buffers.
  VertexId add_module(std::string type_name, std::function<void()> evaluator = {});
  void add_module_entry(VertexId module, const std::string& key, const std::string& name,
                        const at::Tensor& tensor, bool is_parameter);
  // Gives an optimizer's list of parameters the value that graph/optimizers.h explains.
  void list_keys_in_modules(VertexId list, std::vector<at::Tensor> parameters);
  // Adds something that holds `current`, and is handed what was saved as new objects.
  VertexId add_receiver(const State& current, const std::string& key, Accept accept,
                        VertexTraits traits = {.role = Role::kVariable});
  void add_target(VertexId vertex, Accept accept) {
    result_.targets.emplace(vertex, std::move(accept));
  }
  void add_review(std::function<void(Status&)> review) {
    result_.reviews.push_back(std::move(review));
  }
  void add_ending(Assignment ending) { result_.endings.push_back(std::move(ending)); }

  // Says that an optimizer's step changes this parameter, and whether a snapshot would notice that.
  // Only then may it be copied in the background.
  void note_stepped(const at::Tensor& parameter, bool is_noticed);

  // Where a restore leaves what it has found at `key` and has no place for. Call it while visiting.
  std::shared_ptr<State::Items> carrier_at(const std::string& key);
  // Of such items, those that are to be described now. The checkpoint will list them.
  State::Items carry(const State::Items& items, const std::string& key);

  // Describing fails unless each object that is expected is noted too, before or after.
  void expect_stateful(const Stateful& object, const std::string& key);
  void note_stateful(const Stateful& object) { statefuls_.insert(&object); }

  // Visits `state`, taking the tensors with these keys within it as shards.
  VertexId visit_sharded(const State& state, const std::string& key,
                         const std::map<std::string, Shard>& shards);
  // Null for a whole tensor. Sure to be known only in work that is done last.
  std::shared_ptr<const Sharding> sharding_of(const at::Tensor& tensor) const;
  void do_last(std::function<void()> work) { last_.push_back(std::move(work)); }

 private:
  friend Description describe(const State& state, Purpose purpose);
  explicit Describer(Purpose purpose) : purpose_(purpose) {}

  // What is around the State that is being visited.
  enum class Place : uint8_t { kFree, kInVariable, kInCopy };

  VertexId visit_in(Place place, const State& state, const std::string& key);
  VertexId add_contents(const State::Contents& contents, const std::string& key);
  VertexId add_shared(const State::Contents& contents, const std::string& key);
  VertexId add_variable(const State::Contents& variable, const std::string& key);
  VertexId add_object(const State::Contents& object, const std::string& key);
  VertexId add_leaf_tensor(const State::Contents& contents, const std::string& key);
  VertexId add_numbers(const State::Contents& list, const std::string& key);
  VertexId add_sparse(const at::Tensor& tensor, const std::string& key, TensorTraits traits);
  // Matching sees only what is inside per-rank state.
  Vertex& matched_vertex(VertexId& id);
  void make_receiver(VertexId id, Accept accept, VertexTraits traits);
  void list_carried();
  void settle_steadiness();

  Purpose purpose_;
  Description result_;
  Place place_ = Place::kFree;
  std::pair<const State::Contents*, size_t> outermost_live_;  // With the length of its key.
  size_t objects_in_variables_ = 0;
  size_t loaders_ = 0;
  int64_t numbers_as_values_ = 0;
  std::vector<std::shared_ptr<const void>> owners_;  // Of the States that are being visited.
  std::map<std::pair<std::shared_ptr<const void>, std::type_index>, VertexId> shared_;
  size_t depth_ = 0;  // Of visit().
  TensorAdder adder_{result_.live, /*will_copy=*/purpose_ != Purpose::kLook};
  std::map<std::string, const Shard*> unmet_shards_;
  std::unordered_map<const void*, std::shared_ptr<const Sharding>> shardings_;
  std::set<const Stateful*> statefuls_;
  std::unordered_map<const void*, std::string> module_entries_;  // With the first key of each.
  std::unordered_map<const void*, bool> stepped_;  // With whether each such step is noticed.
  std::vector<TensorId> trained_;
  Value::List carried_;
  std::vector<std::function<void()>> last_;
};

// Why a state with more than kMaxVertices is refused.
std::string too_many_vertices();

// Turns parts of a saved graph into States, keeping what they share.
class Rebuilder {
 public:
  // `live` builds what a restore's results keep of the live graph.
  Rebuilder(const Graph& graph, std::function<at::Tensor(TensorId)> tensor_at,
            Rebuilder* live = nullptr)
      : graph_(graph), tensor_at_(std::move(tensor_at)), live_(live) {}

  State build(VertexId id, size_t depth = 0);

 private:
  const Graph& graph_;
  std::function<at::Tensor(TensorId)> tensor_at_;
  Rebuilder* live_;
  std::unordered_map<VertexId, State> built_;
};

}  // namespace torchcairn
