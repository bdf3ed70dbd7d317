#include "format/sections.h"

#include "format/message_limits.h"
#include "torchcairn/manifest.pb.h"

namespace torchcairn {
namespace {

// Never destroyed, because a background save may outlive main().
struct Outlines {
  const MessageShape flat{};
  const MessageShape integers{{{proto::Value::Integers::kItemsFieldNumber, nullptr}}};
  const MessageShape list{{{proto::Value::List::kItemsFieldNumber, &value}}};
  const MessageShape value{
      {{proto::Value::kListFieldNumber, &list}, {proto::Value::kIntegersFieldNumber, &integers}}};

  const MessageShape record{{{proto::StepRecord::kMetricsFieldNumber, &flat},
                             {proto::StepRecord::kSupersededFieldNumber, nullptr},
                             {proto::StepRecord::kLoopsFieldNumber, &flat}}};
  const MessageShape summary{{{proto::Summary::kMetadataFieldNumber, &value},
                              {proto::Summary::kRecordFieldNumber, &record}}};

  const MessageShape vertex{{{proto::TrackableObject::kChildrenFieldNumber, &flat},
                             {proto::TrackableObject::kAnnexesFieldNumber, &flat},
                             {proto::TrackableObject::kValueFieldNumber, &value}}};
  const MessageShape tensor{
      {{proto::TensorSpec::kShapeFieldNumber, nullptr, kMaxTensorRank, "dimensions in a tensor"}}};
  const MessageShape graph{
      {{proto::TrackableObjectGraph::kNodesFieldNumber, &vertex, kMaxVertices, "objects"},
       {proto::TrackableObjectGraph::kTensorsFieldNumber, &tensor, kMaxVertices, "tensors"}}};

  const MessageShape boxes{{{proto::Boxes::kNumbersFieldNumber, nullptr}}};
  const MessageShape pieces{
      {{proto::Pieces::kTensorsFieldNumber, nullptr, kMaxPiecesPerTensor, "pieces in a tensor"},
       {proto::Pieces::kBoxesFieldNumber, &boxes},
       {proto::Pieces::kFilesFieldNumber, nullptr},
       {proto::Pieces::kOffsetsFieldNumber, nullptr},
       {proto::Pieces::kFirstChunksFieldNumber, nullptr}}};

  const MessageShape carried{{{proto::Pieces::kTensorsFieldNumber, nullptr},
                              {proto::Pieces::kBoxesFieldNumber, &boxes},
                              {proto::Pieces::kFilesFieldNumber, nullptr},
                              {proto::Pieces::kOffsetsFieldNumber, nullptr},
                              {proto::Pieces::kFirstChunksFieldNumber, nullptr}}};
  const MessageShape files{{{proto::FileTable::kFilesFieldNumber, &flat, kMaxFiles, "data files"},
                            {proto::FileTable::kAssetsFieldNumber, &flat, kMaxFiles, "assets"},
                            {proto::FileTable::kCarriedFieldNumber, &carried}}};

  const MessageShape* by_kind[4] = {&summary, &graph, &files, &pieces};
};

}  // namespace

void check_section_limits(SectionKind kind, std::string_view bytes) {
  static const auto* outlines = new Outlines();
  check_message_limits(bytes, *outlines->by_kind[kind - kSummary]);
}

}  // namespace torchcairn
