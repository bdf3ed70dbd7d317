#include "graph/graph_union.h"
#include "graph/keys.h"
#include "support.h"

namespace torchcairn::test {
namespace {

using ::testing::ElementsAre;

// A dict of float32 vectors.
Graph flat(const std::map<std::string, int64_t>& sizes) {
  Graph graph;
  graph.add({.kind = VertexKind::kDict});
  for (const auto& [name, size] : sizes) {
    graph.link(
        kRoot, name,
        graph.add_tensor_vertex(graph.add_tensor({DType::kFloat32, DType::kFloat32, {size}})));
  }
  return graph;
}

std::vector<std::string> keys_of(const Graph& graph) {
  std::vector<std::string> keys;
  for (const KeyEntry& entry : walk_keys(graph)) keys.push_back(entry.key);
  return keys;
}

TEST(Keys, ListEveryPathButNoCycle) {
  Graph graph = flat({});
  const VertexId shared = graph.add({.kind = VertexKind::kList});
  graph.link(kRoot, "a", shared);
  graph.link(kRoot, "b.c", shared);
  graph.link(shared, size_t{0}, kRoot);
  EXPECT_THAT(keys_of(graph), ElementsAre("", "a", "b.c", "a.0", "b.c.0"));
}

TEST(Keys, SelectAndRenameTakeWholeSegments) {
  const Selection selection({"model.layer", "model-x"});
  EXPECT_EQ(selection.of("model.layer.weight"), Selected::kWholly);
  EXPECT_EQ(selection.of("model"), Selected::kPartly);
  EXPECT_EQ(selection.of("model.layers"), Selected::kNo);
  const Renames renames({{"a", "x"}, {"a.b.", ""}, {"", "rest"}});
  EXPECT_EQ(renames.apply("a.bc"), "x.bc");
  EXPECT_EQ(renames.apply("a.b.c"), "c");
  EXPECT_EQ(renames.apply("ab"), "rest.ab");
}

TEST(GraphUnion, JoinsRanksAndKeepsTheirTies) {
  Graph tied = flat({{"a", 2}});
  tied.link(kRoot, "b", tied.add_tensor_vertex(0));
  GraphUnion all(2);
  all.add(flat({{"a", 2}, {"b", 2}, {"c", 1}}), 0);
  all.add(tied, 1);
  const Graph graph = all.finish().graph;
  EXPECT_THAT(keys_of(graph), ElementsAre("", "a", "b", "c"));
  EXPECT_EQ(graph.tensors.size(), 2);
  const auto tensor_at = [&](const char* key) {
    return graph.vertices[graph.vertices[0].child(key)].tensor;
  };
  EXPECT_EQ(tensor_at("a"), tensor_at("b"));
}

TEST(GraphUnion, GivesTensorsOfOtherShapesToTheirRanks) {
  GraphUnion all(3);
  for (int rank = 0; rank < 3; ++rank) all.add(flat({{"a", 2}, {"c", rank == 1 ? 5 : 1}}), rank);
  GraphUnion::Result united = all.finish();
  for (const RankDifference& difference : united.differences)
    split_by_rank(united.graph, difference, 3);
  EXPECT_THAT(keys_of(united.graph), ElementsAre("", "a", "c", "c.0", "c.1", "c.2"));
  EXPECT_EQ(united.graph.tensors.size(), 3);
}

TEST(GraphUnion, RefusesShardsOfTensorsOfOtherShapes) {
  GraphUnion all(2);
  all.add(flat({{"c", 4}}), 0, {true});
  EXPECT_FAILS(all.add(flat({{"c", 5}}), 1, {true}), MismatchError,
               "'c' is a float32[4] tensor on rank 0");
}

}  // namespace
}  // namespace torchcairn::test
