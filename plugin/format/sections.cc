#include "format/sections.h"

#include "format/message_limits.h"
#include "torchcairn/manifest.pb.h"

namespace torchcairn {
namespace {

// Never destroyed, because a background save may outlive main().
struct Outlines {
  const Outline flat{};
  const Outline integers{{{proto::Value::Integers::kItemsFieldNumber, nullptr}}};
  const Outline list{{{proto::Value::List::kItemsFieldNumber, &value}}};
  const Outline value{
      {{proto::Value::kListFieldNumber, &list}, {proto::Value::kIntegersFieldNumber, &integers}}};

  const Outline record{{{proto::StepRecord::kMetricsFieldNumber, &flat},
                        {proto::StepRecord::kSupersededFieldNumber, nullptr},
                        {proto::StepRecord::kLoopsFieldNumber, &flat}}};
  const Outline summary{{{proto::Summary::kMetadataFieldNumber, &value},
                         {proto::Summary::kRecordFieldNumber, &record}}};

  const Outline node{{{proto::TrackableObject::kChildrenFieldNumber, &flat},
                      {proto::TrackableObject::kAnnexesFieldNumber, &flat},
                      {proto::TrackableObject::kValueFieldNumber, &value}}};
  const Outline tensor{
      {{proto::TensorSpec::kShapeFieldNumber, nullptr, kMaxTensorRank, "dimensions in a tensor"}}};
  const Outline graph{
      {{proto::TrackableObjectGraph::kNodesFieldNumber, &node, kMaxNodes, "nodes"},
       {proto::TrackableObjectGraph::kTensorsFieldNumber, &tensor, kMaxNodes, "tensors"}}};

  const Outline boxes{{{proto::Boxes::kNumbersFieldNumber, nullptr}}};
  const Outline pieces{
      {{proto::Pieces::kTensorsFieldNumber, nullptr, kMaxPiecesPerTensor, "pieces in a tensor"},
       {proto::Pieces::kBoxesFieldNumber, &boxes},
       {proto::Pieces::kFilesFieldNumber, nullptr},
       {proto::Pieces::kOffsetsFieldNumber, nullptr},
       {proto::Pieces::kFirstChunksFieldNumber, nullptr}}};

  const Outline carried{{{proto::Pieces::kTensorsFieldNumber, nullptr},
                         {proto::Pieces::kBoxesFieldNumber, &boxes},
                         {proto::Pieces::kFilesFieldNumber, nullptr},
                         {proto::Pieces::kOffsetsFieldNumber, nullptr},
                         {proto::Pieces::kFirstChunksFieldNumber, nullptr}}};
  const Outline files{{{proto::FileTable::kFilesFieldNumber, &flat, kMaxFiles, "data files"},
                       {proto::FileTable::kAssetsFieldNumber, &flat, kMaxFiles, "assets"},
                       {proto::FileTable::kCarriedFieldNumber, &carried}}};

  const Outline* by_kind[4] = {&summary, &graph, &files, &pieces};
};

}  // namespace

void check_section_limits(SectionKind kind, std::string_view bytes) {
  static const auto* outlines = new Outlines();
  check_message_limits(bytes, *outlines->by_kind[kind - kSummary]);
}

}  // namespace torchcairn
