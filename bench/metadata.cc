// Times the coordinator's work on the metadata of 1,024 tensors that are sharded over many ranks,
// and one rank's work to open the manifest and plan its reads. There is no tensor data.
#include <cstdio>
#include <filesystem>

#include "base/stopwatch.h"
#include "base/text.h"
#include "format/codec.h"
#include "format/names.h"
#include "layout/box.h"
#include "match/match.h"
#include "restore/native_source.h"
#include "save/save_plan.h"

namespace torchcairn {
namespace {

constexpr int kTensors = 1024;
constexpr int64_t kRows = 4;
constexpr int64_t kColumns = 1024;
constexpr uint64_t kShardBytes = kRows * kColumns * 4;

Offer offer_of(int rank, int ranks) {
  const Layout layout(Mesh({"dp"}, {ranks}), {Placement::shard(0)});
  const std::string layout_text = layout.to_string();
  Offer offer;
  offer.graph.add({.kind = VertexKind::kModule});
  for (int i = 0; i < kTensors; ++i) {
    const TensorId tensor = offer.graph.add_tensor(
        {DType::kFloat32, DType::kFloat32, {kRows * ranks, kColumns}, layout_text});
    offer.graph.link(kRoot, formatted("blocks.{}.layer{}.weight", i / 8, i % 8),
                     offer.graph.add_tensor_vertex(tensor));
    offer.holdings.push_back({tensor, {{kRows * rank, 0}, {kRows, kColumns}}});
  }
  return offer;
}

Report report_of(const Orders& orders, int rank) {
  Report report;
  for (const Duty& duty : orders.duties) {
    const uint64_t position = report.pieces.size();
    report.pieces.push_back({duty.tensor, duty.box, 0, position * kShardBytes, position});
  }
  const uint64_t data = report.pieces.size() * kShardBytes;
  report.files.push_back({data_file_name(orders.save_id, rank, 0), data + 16 * report.pieces.size(),
                          0, "", data, "", 65536});
  return report;
}

// Only what rank 0 does is timed, with the decoding and encoding of all messages.
double merge(int ranks, const Location& directory) {
  double seconds = 0;
  const auto timed = [&](const auto& work) {
    const Stopwatch stopwatch;
    work();
    seconds += stopwatch.seconds();
  };
  const std::string save_id = new_save_id();
  SavePlanner planner(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const std::string message = encode(offer_of(rank, ranks));
    timed([&] {
      Offer offer;
      decode(message, offer);
      planner.add_offer(rank, offer);
    });
  }
  SavePlan plan;
  timed([&] { (plan = std::move(planner).plan({})).begin({}); });
  for (int rank = 0; rank < ranks; ++rank) {
    std::string message;
    timed([&] { message = encode(Orders{save_id, std::move(plan.duties[rank])}); });
    Orders orders;
    decode(message, orders);
    message = encode(report_of(orders, rank));
    timed([&] {
      Report report;
      decode(message, report);
      plan.add_report(std::move(report));
    });
  }
  timed([&] {
    Manifest& manifest = plan.finish();
    manifest.summary.save_id = save_id;
    write_file(directory / kManifestName, encode_manifest(manifest));
  });
  return seconds;
}

double plan_reads(int ranks, const Location& directory) {
  const Offer live = offer_of(ranks / 2, ranks);
  const Stopwatch stopwatch;
  NativeSource source(directory);
  source.files();
  PieceReader reader(source, {});
  for (const TensorRead& read : match(source.graph(), live.graph, {}, {}).reads) {
    reader.add({read.saved, "", nullptr, {{live.holdings[read.live].box, {0, 0}}}}, read.dtype,
               source.manifest().pieces(read.saved));
  }
  return stopwatch.seconds();
}

}  // namespace
}  // namespace torchcairn

int main() {
  using namespace torchcairn;
  std::puts("\nmetadata of 1,024 tensors\n  ranks  merge and check  open and plan  manifest");
  for (const int ranks : {128, 256, 512, 1024}) {
    const Location directory =
        Location::resolve(std::filesystem::temp_directory_path() / ("torchcairn-" + new_save_id()));
    make_directories(directory);
    const double merging = merge(ranks, directory);
    const double planning = plan_reads(ranks, directory);
    const uint64_t size = (directory / kManifestName).open()->size();
    std::printf("  %5d  %13.2f s  %11.2f s  %8s\n", ranks, merging, planning,
                size_text(size).c_str());
    remove_tree(directory);
  }
}
