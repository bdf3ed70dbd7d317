#include "format/features.h"

#include <algorithm>
#include <array>

#include "graph/keys.h"
#include "graph/marks.h"

namespace torchcairn {
namespace {

constexpr auto kLaterValueTypes =
    std::to_array<std::string_view>({"enum", "code", "date", "time", "datetime", "timedelta",
                                     "timezone", "zone", "decimal", "uuid"});

bool has_later_type(const Value& value) {
  if (!value.type().empty() && std::ranges::count(kLaterValueTypes, value.type()) > 0) return true;
  return value.kind() == Value::Kind::kList && std::ranges::any_of(value.as_list(), has_later_type);
}

}  // namespace

uint64_t features_of(const Manifest& manifest) {
  const Graph& graph = manifest.graph;
  uint64_t features = has_later_type(manifest.summary.metadata) ? kLaterValuesFeature : 0;
  if (manifest.summary.needs_base()) features |= kDeltaFeature;
  for (const Node& node : graph.nodes) {
    if (node.kind == NodeKind::kComposite) features |= kCompositeFeature;
    if (node.kind == NodeKind::kObject) features |= kObjectFeature;
    if (has_later_type(node.value)) features |= kLaterValuesFeature;
    if (node.kind == NodeKind::kPerRank && !is_tagged_per_rank(node))
      features |= kRankDifferenceFeature;
    if (node.type_name == kRefusedType) features |= kRefusalFeature;
  }
  for (const DataFile& file : manifest.table.files) {
    if (!file.exposed_as.empty()) features |= kPlainFileFeature;
  }
  for (const Piece& piece : manifest.pieces | std::views::join) {
    const std::vector<DataFile>& files = manifest.table.files;
    if (piece.file < files.size() && piece.tensor < graph.tensors.size() &&
        is_in_memory_order(files[piece.file], graph.tensors[piece.tensor]))
      features |= kMemoryOrderFeature;
  }
  return features;
}

}  // namespace torchcairn
