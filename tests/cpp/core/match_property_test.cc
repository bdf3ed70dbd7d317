// Random states, matched against an oracle that knows only flat keys, and against invariants.
#include <random>
#include <set>

#include "core/graph_builder.h"
#include "support.h"

namespace torchcairn::test {
namespace {

using Keys = std::vector<std::string>;

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  size_t below(size_t limit) { return random_() % limit; }
  bool one_in(size_t count) { return below(count) == 0; }
  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  TensorSpec spec() {
    const DType dtype = one_in(4) ? DType::kFloat16 : DType::kFloat32;
    return {dtype, dtype, {one_in(6) ? 3 : 2}};
  }
  // Containers and leaves have different names, so no renaming puts one in the other's place.
  std::string container_key() { return pick<std::string>({"", "a", "ab", "a.b", "a.b.a"}); }
  std::string leaf_key() {
    const std::string container = container_key();
    return join_keys(container, one_in(2) ? "w" : "x");
  }

 private:
  std::mt19937 random_;
};

bool same_contents(TensorId a, TensorId b) { return a % 2 == b % 2; }

// Leaves by key, and a graph that nests them in dicts at random.
struct FlatState {
  std::map<std::string, Vertex> leaves;
  Graph graph;

  explicit FlatState(Dice& dice) {
    graph.add({.kind = VertexKind::kDict});
    for (int i = 0; i < 9; ++i) {
      const std::string key = dice.leaf_key();
      if (leaves.contains(key)) continue;
      Vertex& leaf = leaves[key] = {.value = i};
      if (!dice.one_in(5)) {
        const bool is_tied = !graph.tensors.empty() && dice.one_in(3);
        leaf = {.kind = VertexKind::kTensor,
                .tensor = is_tied ? static_cast<TensorId>(dice.below(graph.tensors.size()))
                                  : graph.add_tensor(dice.spec())};
      }
      nest(dice, key, leaf);
    }
  }

  void nest(Dice& dice, const std::string& key, const Vertex& leaf) {
    VertexId parent = kRoot;
    std::string edge;
    for (const char letter : key) {
      if (letter != '.' || dice.one_in(2)) {
        edge += letter;
        continue;
      }
      if (graph.vertices[parent].child(edge) == kNoId)
        graph.link(parent, edge, graph.add({.kind = VertexKind::kDict}));
      parent = graph.vertices[parent].child(std::exchange(edge, ""));
    }
    graph.link(parent, edge, graph.add(leaf));
  }
};

struct Request {
  Keys select;
  std::map<std::string, std::string> rename;
  bool cast;

  Request(Dice& dice, const FlatState& saved) : cast(dice.one_in(2)) {
    for (const auto& [key, leaf] : saved.leaves) {
      if (dice.one_in(8)) select.emplace_back(dice.one_in(3) ? key : parent_key(key));
    }
    while (dice.one_in(2)) {
      const bool of_leaf = dice.one_in(3);
      const std::string from = of_leaf ? dice.leaf_key() : dice.container_key();
      rename[from] = of_leaf ? dice.leaf_key() : dice.container_key();
    }
  }

  static bool covers(const std::string& prefix, const std::string& key) {
    return prefix.empty() || (key + ".").starts_with(prefix + ".");
  }

  bool selects(const std::string& key) const {
    return select.empty() ||
           std::ranges::any_of(select, [&](const auto& prefix) { return covers(prefix, key); });
  }

  std::string renamed(const std::string& key) const {
    std::string name = key;
    for (const auto& [from, to] : rename) {  // Sorted, so the longest that fits comes last.
      if (covers(from, key)) name = join_keys(to, relative_key(key, from));
    }
    return name;
  }

  // Whether a live key lies where selected keys go.
  bool concerns(const std::string& key) const {
    return select.empty() ||
           std::ranges::any_of(select,
                               [&](const auto& prefix) { return covers(renamed(prefix), key); }) ||
           std::ranges::any_of(rename, [&](const auto& rule) {
             return selects(rule.first) && covers(rule.second, key);
           });
  }
};

// What docs/guides/state.md promises for tensors and plain values.
class Oracle {
 public:
  Oracle(const FlatState& saved, const FlatState& live, const Request& request)
      : saved_(saved.graph.tensors), live_(live.graph.tensors), cast_(request.cast) {
    for (const auto& [key, leaf] : saved.leaves) {
      if (!request.selects(key)) continue;
      const Vertex& first = offered_.emplace(request.renamed(key), leaf).first->second;
      is_ambiguous |= first.tensor != leaf.tensor || first.value != leaf.value;
    }
    std::map<std::string, Vertex> wanted = live.leaves;
    std::erase_if(wanted, [&](const auto& leaf) { return !request.concerns(leaf.first); });

    std::set<TensorId> used;
    for (const auto& [key, leaf] : wanted) {
      if (!offered_.contains(key) || offered_[key].tensor == kNoId) continue;
      used.insert(offered_[key].tensor);
      if (fits(offered_[key], leaf)) sources_[leaf.tensor].push_back(offered_[key].tensor);
    }
    for (const auto& [key, leaf] : wanted) judge(key, leaf);
    for (const auto& [key, leaf] : offered_) {
      if (!wanted.contains(key) && !used.contains(leaf.tensor)) status.unused.push_back(key);
    }
  }

  bool is_ambiguous = false;
  Status status;
  std::map<TensorId, std::vector<TensorId>> fills;  // The saved tensors that may fill a live one.
  std::map<std::string, std::string> values;

 private:
  bool fits(const Vertex& from, const Vertex& to) const {
    if (from.kind != to.kind) return false;
    return to.kind == VertexKind::kValue ||
           (saved_[from.tensor].shape == live_[to.tensor].shape &&
            (cast_ || saved_[from.tensor].dtype == live_[to.tensor].dtype));
  }

  void judge(const std::string& key, const Vertex& leaf) {
    const std::vector<TensorId>& sources = sources_[leaf.tensor];
    const auto differs = [&](TensorId other) {
      return saved_[other].dtype != saved_[sources[0]].dtype || !same_contents(other, sources[0]);
    };
    const bool is_offered = offered_.contains(key);
    if ((is_offered && !fits(offered_[key], leaf)) || std::ranges::any_of(sources, differs)) {
      status.mismatched.push_back(key);
    } else if (!sources.empty()) {
      status.restored.push_back(key);
      if (saved_[sources[0]].dtype != live_[leaf.tensor].dtype) status.cast.push_back(key);
      fills[leaf.tensor] = sources;
    } else if (is_offered) {
      status.restored.push_back(key);
      values[key] = offered_[key].value.to_string();
    } else {
      status.missing.push_back(key);
    }
  }

  const std::vector<TensorSpec>& saved_;
  const std::vector<TensorSpec>& live_;
  bool cast_;
  std::map<std::string, Vertex> offered_;  // By renamed key.
  std::map<TensorId, std::vector<TensorId>> sources_;
};

// Containers of every plain kind, with sharing and with the traits that adapters give.
class Tangle {
 public:
  explicit Tangle(Dice& dice) : dice_(dice) {}

  Graph graph() { return dict(children(0)).graph(); }

 private:
  Thing::Children children(int depth) {
    Thing::Children all;
    for (size_t i = dice_.below(3) + (depth == 0 ? 2 : 0); i > 0; --i)
      all.emplace_back(std::to_string(all.size()), thing(depth + 1));
    return all;
  }

  Thing thing(int depth) {
    if (!made_.empty() && dice_.one_in(5)) return dice_.pick(made_);
    if (dice_.one_in(10)) {
      // Its tensor may be that of a plain one.
      const Thing base =
          made_.empty() || dice_.one_in(2) ? tensor(dice_.spec()) : dice_.pick(made_);
      if (base.is_tensor())
        return made_.emplace_back(base.alias().with({.role = Role::kVariable, .resizable = true}));
    }
    const VertexTraits traits = dice_.pick<VertexTraits>({{},
                                                          {},
                                                          {},
                                                          {},
                                                          {.role = Role::kVariable},
                                                          {.role = Role::kFixed},
                                                          {.role = Role::kImmutable},
                                                          {.attachable = true}});
    Thing bare = bare_thing(depth);
    // A tensor that can be filled has that role wherever it sits, since nothing need be assigned.
    const bool is_filled = bare.is_tensor() && traits.role != Role::kVariable;
    return made_.emplace_back(is_filled ? std::move(bare) : std::move(bare).with(traits));
  }

  Thing bare_thing(int depth) {
    if (depth < 3 && dice_.one_in(depth + 1)) {
      const auto kind = dice_.pick<VertexKind>(
          {VertexKind::kDict, VertexKind::kList, VertexKind::kTuple, VertexKind::kModule});
      return {{.kind = kind}, children(depth)};
    }
    if (dice_.one_in(3)) return dice_.pick<Value>({Value(), 1, 2});
    TensorSpec spec = dice_.spec();
    spec.traits.unallocated = dice_.one_in(6);
    return tensor(std::move(spec));
  }

  Dice& dice_;
  std::vector<Thing> made_;
};

void expect_safe_to_apply(const Match& found, const Graph& saved, const Graph& live) {
  std::set<TensorId> written;
  for (const TensorRead& read : found.reads) {
    ASSERT_EQ(read.live == kNoId, read.destination == Destination::kNew);
    if (read.destination == Destination::kNew || read.destination == Destination::kBeside) continue;
    const TensorSpec& target = live.tensors.at(read.live);
    EXPECT_EQ(target.shape, saved.tensors.at(read.saved).shape);
    if (read.destination == Destination::kLike) continue;
    EXPECT_TRUE(written.insert(read.live).second) << "a tensor is written twice";
    EXPECT_EQ(read.dtype, target.dtype);
    EXPECT_FALSE(target.traits.unallocated);
  }
  std::set<VertexId> assigned;
  for (const Delivery& delivery : found.deliveries) {
    EXPECT_TRUE(assigned.insert(delivery.live).second) << delivery.key << " is assigned twice";
    const Vertex& vertex = live.vertices.at(delivery.live);
    EXPECT_FALSE(vertex.has_role(Role::kFixed) && vertex.kind != VertexKind::kTensor)
        << delivery.key;
  }
  for (const Vertex& vertex : found.results.vertices)
    EXPECT_TRUE(vertex.kind != VertexKind::kTensor || vertex.tensor < found.reads.size());
}

void expect_consistent_lists(const Status& status) {
  std::set<std::string> seen;
  for (const Keys* keys : {&status.restored, &status.missing, &status.mismatched}) {
    for (const std::string& key : *keys) EXPECT_TRUE(seen.insert(key).second) << lists_of(status);
  }
  EXPECT_TRUE(std::ranges::includes(status.restored, status.cast));
  EXPECT_TRUE(std::ranges::includes(status.unused, status.pending));
}

void for_each_seed(unsigned count, const std::function<void(Dice&)>& check) {
  for (unsigned seed = 0; seed < count && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(formatted("seed {}", seed));
    Dice dice(seed);
    check(dice);
  }
}

// The oracle puts each selected live leaf in exactly one of restored, missing and mismatched.
TEST(MatchProperty, AgreesWithTheOracle) {
  for_each_seed(2000, [](Dice& dice) {
    const FlatState saved(dice);
    const FlatState live(dice);
    const Request request(dice, saved);
    const Oracle oracle(saved, live, request);
    const MatchOptions options{.selection = Selection(request.select),
                               .renames = Renames(request.rename),
                               .cast = request.cast,
                               .same_contents = same_contents};
    if (oracle.is_ambiguous) {
      EXPECT_FAILS(match(saved.graph, live.graph, {}, options), InvalidArgumentError, "would both");
      return;
    }
    const Match found = match(saved.graph, live.graph, {}, options);
    EXPECT_EQ(lists_of(found.status), lists_of(oracle.status));
    expect_safe_to_apply(found, saved.graph, live.graph);

    ASSERT_EQ(found.reads.size(), oracle.fills.size());
    for (const TensorRead& read : found.reads)
      EXPECT_THAT(oracle.fills.at(read.live), ::testing::Contains(read.saved));
    std::map<std::string, std::string> values;
    for (const Delivery& delivery : found.deliveries)
      values[delivery.key] = found.results.vertices[delivery.result].value.to_string();
    EXPECT_EQ(values, oracle.values);
  });
}

TEST(MatchProperty, AnyTwoStatesGiveASafeResult) {
  for_each_seed(1500, [](Dice& dice) {
    const Graph saved = Tangle(dice).graph();
    const Graph live = Tangle(dice).graph();
    MatchOptions options{.cast = dice.one_in(2), .same_contents = same_contents};
    if (dice.one_in(3)) options.selection = Selection({dice.pick(walk_keys(saved)).key});
    if (dice.one_in(3)) options.renames = Renames({{"0", "1"}, {"1", "0"}});
    const Match found = match(saved, live, {}, options);
    expect_safe_to_apply(found, saved, live);
    expect_consistent_lists(found.status);
  });
}

TEST(MatchProperty, AStateMatchesItselfCompletely) {
  for_each_seed(1500, [](Dice& dice) {
    const Graph graph = Tangle(dice).graph();
    const Match found = match(graph, graph, {}, {});
    EXPECT_TRUE(found.status.is_complete()) << lists_of(found.status);
    expect_safe_to_apply(found, graph, graph);
    std::set<TensorId> read;
    for (const TensorRead& each : found.reads) read.insert(each.saved);
    EXPECT_EQ(read.size(), graph.tensors.size());
  });
}

}  // namespace
}  // namespace torchcairn::test
