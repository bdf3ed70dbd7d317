#include "base/limits.h"
#include "graph/keyed.h"
#include "graph/marks.h"
#include "graph/ranks.h"
#include "private/description.h"
#include "serving/follower_core.h"
#include "training/epoch_loop.h"

namespace torchcairn::ops {
namespace {

// Every number that both languages know, by its Python class and name.
c10::Dict<std::string, int64_t> constants() {
  c10::Dict<std::string, int64_t> numbers;
  const auto add = [&](const std::string& name, auto number) {
    numbers.insert(name, static_cast<int64_t>(number));
  };
  for (size_t bit = 0; bit < kVertexTraits.size(); ++bit) add(kVertexTraits[bit].name, 1U << bit);
  for (size_t bit = 0; bit < kTensorTraits.size(); ++bit) add(kTensorTraits[bit].name, 1U << bit);
  add("Form.VALUE", VertexKind::kValue);
  add("Form.TENSOR", VertexKind::kTensor);
  add("Form.DICT", VertexKind::kDict);
  add("Form.LIST", VertexKind::kList);
  add("Form.TUPLE", VertexKind::kTuple);
  add("Form.MODULE", VertexKind::kModule);
  add("Form.OPTIMIZER", VertexKind::kOptimizer);
  add("Form.RECORD", VertexKind::kRecord);
  add("Form.PER_RANK", VertexKind::kPerRank);
  add("Form.COMPOSITE", VertexKind::kComposite);
  add("Form.OBJECT", VertexKind::kObject);
  add("Role.IN_PLACE", Role::kInPlace);
  add("Role.FIXED", Role::kFixed);
  add("Role.IMMUTABLE", Role::kImmutable);
  add("Role.VARIABLE", Role::kVariable);
  add("Role.LOADER", Role::kLoader);
  add("Role.GENERATOR", Role::kGenerator);
  add("OnResize.MISMATCH", OnResize::kMismatch);
  add("OnResize.NOTHING", OnResize::kNothing);
  add("OnResize.RANK_MODULO_SAVED", OnResize::kRankModuloSaved);
  add("Destination.IN_PLACE", Destination::kInPlace);
  add("Destination.LIKE", Destination::kLike);
  add("LoopAction.RESTORE", EpochLoop::Action::kRestore);
  add("LoopAction.SAVE", EpochLoop::Action::kSave);
  add("LoopAction.RUN_EPOCH", EpochLoop::Action::kRunEpoch);
  add("LoopAction.END", EpochLoop::Action::kEnd);
  add("Need.NOTHING", ManagerCore::Need::kNothing);
  add("Need.CALL", ManagerCore::Need::kCall);
  add("Need.METRICS", ManagerCore::Need::kMetrics);
  add("Closing.CLEAN", ManagerCore::Closing::kClean);
  add("Closing.AT_EXIT", ManagerCore::Closing::kAtExit);
  add("Closing.UNWINDING", ManagerCore::Closing::kUnwinding);
  add("Occasion.START", Trigger::kStart);
  add("Occasion.ASKED", Trigger::kAsked);
  add("Occasion.POLL", Trigger::kPoll);
  add("Verdict.AGAIN", Verdict::kAgain);
  add("Verdict.SWITCH", Verdict::kSwitch);
  add("Limit.PLAIN_BYTES", kMaxSectionBytes);
  add("Limit.FIELDS", kMaxFields);
  add("Limit.VERTICES", kMaxVertices);
  add("Limit.VALUE_DEPTH", kMaxValueDepth);
  add("Limit.PIECES", kMaxPiecesPerTensor);
  return numbers;
}

c10::Dict<std::string, std::string> type_names() {
  c10::Dict<std::string, std::string> names;
  const auto add = [&](const std::string& name, std::string_view text) {
    names.insert("TypeName." + name, std::string(text));
  };
  add("SAVE_COUNTER", kSaveCounterType);
  add("STATE_OF", kStateOfType);
  add("ANNEX", kAnnexType);
  add("SHARDS", kShardsType);
  add("GENERATORS", kGeneratorsType);
  add("MERGED", kMergedType);
  add("ABSENT", kAbsentType);
  add("NUMBERS", kNumbersType);
  add("KEPT", kKeptType);
  add("TRANSIENT", kTransient);
  add("MATCHED", kMatchedType);
  add("KEYED", kKeyedType);
  add("KEYED_ENTRY", kKeyedEntryType);
  add("REFUSED", kRefusedType);
  add("TABLE", kTableType);
  return names;
}

struct Constants : torch::CustomClassHolder {};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) {
  library.class_<Constants>("_Constants")
      .def_static("numbers", constants)
      .def_static("type_names", type_names);
  define_task(library);
  define_process(library);
  define_key_arguments(library);
  define_description(library);
  define_options(library);
  define_saving(library);
  define_restoration(library);
  define_source(library);
  define_conversion(library);
  define_manager(library);
  define_series(library);
  define_follower(library);
  define_weight_feed(library);
}

}  // namespace torchcairn::ops
