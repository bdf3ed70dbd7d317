#include "save/save_plan.h"

#include <algorithm>
#include <unordered_set>

#include "base/language.h"
#include "base/limits.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "graph/exclusion.h"
#include "graph/inference.h"
#include "layout/box.h"
#include "layout/coverage.h"
#include "restore/source.h"
#include "save/exposed_files.h"
#include "save/narrowing.h"
#include "save/outline.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A replica larger than this is written by several of its holders.
constexpr uint64_t kLargestUndividedReplica = 16 * kMiB;

// Two values may have one key for as long as they are equal.
bool values_share_a_key(const Graph& graph, const std::vector<KeyEntry>& entries) {
  std::unordered_set<std::string_view> keys;
  return std::ranges::any_of(entries, [&](const KeyEntry& entry) {
    return is_plain_value(graph.vertices[entry.vertex]) && !keys.insert(entry.key).second;
  });
}

bool is_in_any(std::span<const ExposedFile> files, TensorId tensor) {
  return std::ranges::any_of(files, [&](const ExposedFile& file) {
    return std::ranges::count(file.tensors, tensor, &ExposedFile::Tensor::id) > 0;
  });
}

std::string key_at(const Graph& graph, VertexId vertex) {
  const std::vector<KeyEntry> entries = walk_keys(graph, {.choose_rank = common_rank});
  const auto entry = std::ranges::find(entries, vertex, &KeyEntry::vertex);
  return entry == entries.end() ? "" : entry->key;
}

// An exposed file has rank 0's tensors, which make the model only if the others differ in buffers.
void check_fits_exposed_files(const SavePlan& plan, const RankDifference& difference) {
  const Graph& graph = plan.manifest.graph;
  if (difference.type == kVaryingType &&
      is_in_any(std::span(plan.exposed_files).first(plan.chosen_files),
                graph.vertices[difference.place].tensor))
    refuse_to_expose(key_at(graph, difference.place), "it differs between ranks");
}

}  // namespace

SavePlanner::SavePlanner(int world_size)
    : union_(world_size), shares_(world_size), loads_(world_size) {
  plan_.duties.resize(world_size);
  plan_.contents.outline.world_size = world_size;
}

void SavePlanner::add_offer(int rank, const Offer& offer) {
  const Graph& graph = offer.graph;
  std::vector<bool> is_shard(graph.tensors.size());
  for (const Holding& holding : offer.holdings)
    is_shard.at(holding.tensor) = holding.box.shape != graph.tensors.at(holding.tensor).shape;
  GraphUnion::VertexLinks links = union_.add(graph, rank, is_shard);
  std::ranges::sort(links);

  VertexId counted = 0;
  VertexId place = 0;  // Among the rank's plain values.
  for (const auto& [own, merged] : links) {
    for (; counted < own; ++counted) place += is_plain_value(graph.vertices[counted]) ? 1 : 0;
    const Vertex& vertex = graph.vertices[own];
    if (is_plain_value(vertex)) {
      shares_[rank].values.emplace_back(place, merged);
      plan_.contents.add_value(union_.graph(), merged, rank, vertex.value);
    }
    for (const Holding& holding :
         std::ranges::equal_range(offer.holdings, vertex.tensor, {}, &Holding::tensor)) {
      claims_.push_back(
          {holding, static_cast<uint32_t>(&holding - offer.holdings.data()), rank, merged});
    }
  }
}

SavePlan SavePlanner::plan(const SaveOptions& options, const LiveState& own) && {
  GraphUnion::Result united = union_.finish();
  Graph& graph = plan_.manifest.graph = std::move(united.graph);
  RankContents::Outline& outline = plan_.contents.outline;
  outline.tensor_count = graph.tensors.size();
  outline.differences = std::move(united.differences);
  outline.wholes = std::move(united.wholes);
  outline.types = std::move(united.types);
  outline.stages = std::move(united.stages);

  const std::vector<KeyEntry> entries = walk_keys(graph, {.choose_rank = common_rank});
  check_keys_differ(graph, entries);
  const auto narrowed = std::views::keys(options.store_as);
  refuse_idle("store_as", idle_prefixes({narrowed.begin(), narrowed.end()}, graph, entries));
  narrow_dtypes(graph, entries, options.store_as);
  for (const Claim& claim : claims_) {
    TensorSpec& spec = graph.tensors[graph.vertices[claim.vertex].tensor];
    if (claim.holding.is_too_large) spec.stored_dtype = spec.dtype;
  }
  if (options.inference)
    refuse_idle("inference", idle_prefixes({*options.inference}, graph, entries));
  plan_.manifest.summary.inference =
      options.inference ? options.inference : default_inference_key(graph, entries);
  plan_.exposed_files = choose_exposed_files(graph, entries, options.safetensors);
  plan_.chosen_files = plan_.exposed_files.size();
  add_library_files(own);
  for (const RankDifference& difference : outline.differences)
    check_fits_exposed_files(plan_, difference);
  plan_.is_repeatable = !values_share_a_key(graph, entries);

  std::vector<bool> is_in_exposed_file(graph.tensors.size());
  for (const ExposedFile& file : plan_.exposed_files) {
    for (const ExposedFile::Tensor& tensor : file.tensors) {
      if (tensor.id == kNoId) continue;
      if (is_in_exposed_file[tensor.id])
        throw UnsupportedError(quote(file.exposed_as) + " shares a tensor with another file");
      is_in_exposed_file[tensor.id] = true;
    }
  }
  std::vector<std::vector<Claim>> claims(graph.tensors.size());
  for (Claim& claim : claims_)
    claims[graph.vertices[claim.vertex].tensor].push_back(std::move(claim));
  claims_ = {};
  std::vector<Replicas> shared;
  for (TensorId tensor = 0; tensor < claims.size(); ++tensor) {
    const std::vector<Replicas> boxes = check(tensor, claims[tensor]);
    note_replicas(boxes);
    for (const Replicas& replicas : boxes) {
      const Claim& first = replicas.claims.front();
      const Box& box = first.holding.box;
      if (is_in_exposed_file[tensor] &&
          (first.rank != 0 || box.shape != graph.tensors[tensor].shape))
        refuse_to_expose(union_.key_of(first.vertex), "rank 0 does not hold it whole");
      if (is_in_exposed_file[tensor] || first.rank == replicas.claims.back().rank) {
        give(first, tensor, box);
      } else {
        shared.push_back(replicas);
      }
    }
  }
  share_out(shared);
  for (std::vector<Duty>& duties : plan_.duties)
    std::ranges::stable_sort(duties, {}, &Duty::holding);
  list_shares();
  return std::move(plan_);
}

void SavePlanner::add_library_files(const LiveState& own) {
  if (own.files.empty()) return;
  const Graph& graph = plan_.manifest.graph;
  std::map<TensorId, TensorId> stored;
  for (const Claim& claim : claims_) {
    if (claim.rank == 0) stored[claim.holding.tensor] = graph.vertices[claim.vertex].tensor;
  }
  for (const LibraryFile& file : own.files)
    plan_.exposed_files.push_back(exposed_file_of(file, own.graph, graph, stored));
}

std::vector<SavePlanner::Replicas> SavePlanner::check(TensorId tensor, std::vector<Claim>& claims) {
  const auto order = [](const Claim& it) { return std::tie(it.holding.box, it.rank, it.index); };
  if (!std::ranges::is_sorted(claims, {}, order)) std::ranges::stable_sort(claims, {}, order);
  std::vector<Replicas> replicas;
  std::vector<const Box*> boxes;
  for (auto first = claims.begin(), end = first; first != claims.end(); first = end) {
    while (end != claims.end() && end->holding.box == first->holding.box) ++end;
    replicas.push_back({tensor, {first, end}});
    boxes.push_back(&first->holding.box);
  }
  const Graph& graph = plan_.manifest.graph;
  const auto fault = check_coverage(whole(graph.tensors[tensor].shape), boxes);
  if (!fault) return replicas;
  const auto vertex =
      std::ranges::find(graph.vertices, tensor, &Vertex::tensor) - graph.vertices.begin();
  const auto holder = [&](size_t box) { return replicas[box].claims[0].rank; };
  throw MismatchError(
      formatted("the shards of {} do not make a whole: {}{}",
                key_text(union_.key_of(static_cast<VertexId>(vertex))), fault->to_string(),
                fault->kind == CoverageFault::Kind::kOverlap
                    ? formatted(", on ranks {} and {}", holder(fault->first), holder(fault->second))
                    : ". Every rank that holds a shard must take part in the save"));
}

void SavePlanner::note_replicas(const std::vector<Replicas>& boxes) {
  const auto has_several_holders = [](const Replicas& box) {
    const auto holder = [](const Claim& claim) { return std::pair(claim.rank, claim.index); };
    return holder(box.claims.front()) != holder(box.claims.back());
  };
  const auto can_wait = [](const Replicas& box) {
    return std::ranges::all_of(box.claims, [](const Claim& it) { return it.holding.is_deferred; });
  };
  if (std::ranges::none_of(boxes, has_several_holders)) return;
  const Moment moment = std::ranges::all_of(boxes, can_wait) ? kDeferred : kAtOnce;
  std::vector<Box>& known = plan_.contents.outline.boxes;
  for (const Replicas& box : boxes) {
    const auto position = static_cast<uint32_t>(known.size());
    known.push_back(box.claims[0].holding.box);
    for (const Claim& claim : box.claims)
      shares_[claim.rank].replicas.at(moment).push_back({claim.vertex, claim.index, position});
  }
}

void SavePlanner::list_shares() {
  RankContents::Outline& outline = plan_.contents.outline;
  std::map<RankContents::Share, uint32_t> numbers;
  for (RankContents::Share& share : shares_) {
    const auto [known, is_new] = numbers.try_emplace(std::move(share), numbers.size());
    if (is_new) outline.shares.push_back(known->first);
    outline.share_of_rank.push_back(known->second);
  }
}

// Largest first, each to the holder with the least so far.
void SavePlanner::share_out(const std::vector<Replicas>& shared) {
  struct Job {
    const Replicas* replicas;
    Box box;
    uint64_t bytes;
  };
  std::vector<Job> jobs;
  for (const Replicas& replicas : shared) {
    const Box& box = replicas.claims[0].holding.box;
    const size_t element = element_size(plan_.manifest.graph.tensors[replicas.tensor].stored_dtype);
    for_each_slab(
        box, static_cast<int64_t>(kLargestUndividedReplica / element),
        [&](const Box& slab) { jobs.push_back({&replicas, slab, volume(slab.shape) * element}); });
  }
  std::ranges::stable_sort(jobs, std::greater(), &Job::bytes);
  for (const Job& job : jobs) {
    const auto idlest = std::ranges::min_element(
        job.replicas->claims, {}, [&](const Claim& claim) { return loads_[claim.rank]; });
    give(*idlest, job.replicas->tensor, job.box);
  }
}

void SavePlanner::give(const Claim& claim, TensorId tensor, const Box& box) {
  const DType stored = plan_.manifest.graph.tensors[tensor].stored_dtype;
  plan_.duties[claim.rank].push_back({claim.index, tensor, stored, box});
  loads_[claim.rank] += volume(box.shape) * element_size(stored);
}

void SavePlan::begin(const SaveOptions& options) {
  manifest.summary.metadata = options.metadata;
  manifest.summary.exposes_files = options.expose_assets || !exposed_files.empty();
  manifest.table.exposes_assets = options.expose_assets;
}

std::vector<Orders> SavePlan::split_replicas(Moment moment,
                                             const std::vector<std::vector<uint64_t>>& checksums,
                                             const SaveOptions& options) {
  return contents.split_replicas(
      manifest.graph, moment, checksums, [&](const RankDifference& found) {
        check_fits_exposed_files(*this, found);
        if (!options.check_replicas || found.type != kVaryingType) return;
        const Variant& first = found.variants[0];
        const auto other = std::ranges::find_if(
            found.variants, [&](const Variant& variant) { return variant.vertex != first.vertex; });
        throw MismatchError(
            formatted("{} differs between ranks {} and {}. If it is meant to, wrap it in {}",
                      key_text(key_at(manifest.graph, found.place)), first.ranks[0],
                      other->ranks[0], per_rank_text()));
      });
}

void SavePlan::keep_outline() {
  Manifest kept;
  kept.summary.inference = manifest.summary.inference;
  kept.graph = std::move(manifest.graph);
  manifest = std::move(kept);
  contents.forget(manifest.graph);
  for (Vertex& vertex : manifest.graph.vertices) {
    if (is_plain_value(vertex)) vertex.value = {};
  }
}

void SavePlan::add_report(Report report) {
  manifest.pieces.resize(manifest.graph.tensors.size());
  std::vector<DataFile>& files = manifest.table.files;
  for (Piece& piece : report.pieces) {
    const bool is_carried =
        report.files.at(piece.file).is_delta() && !manifest.summary.needs_base();
    piece.file += static_cast<uint32_t>(files.size());
    (is_carried ? manifest.table.carried : manifest.pieces.at(piece.tensor))
        .push_back(std::move(piece));
  }
  std::ranges::move(report.files, std::back_inserter(files));
  if (report.non_finite) report.non_finite->add_to(manifest.summary.non_finite);
}

Manifest& SavePlan::finish() {
  for (TensorId tensor = 0; tensor < manifest.pieces.size(); ++tensor) {
    int64_t written = 0;
    for (const Piece& piece : manifest.pieces[tensor]) written += volume(piece.box.shape);
    if (written != volume(manifest.graph.tensors[tensor].shape)) {
      throw CheckpointError(
          "the ranks did not write what they were given. Do all run the same torchcairn?");
    }
  }
  contents.split(manifest.graph);
  Summary& summary = manifest.summary;
  summary.time = seconds_since_1970();
  summary.world_size = static_cast<int>(duties.size());
  summary.producer = "torchcairn " TORCHCAIRN_VERSION;
  count_tensors(manifest.graph, summary);
  if (summary.delta) {
    summary.delta->delta_bytes = 0;
    for (const DataFile& file : manifest.table.files)
      summary.delta->delta_bytes += file.is_delta() ? file.size : 0;
  }
  return manifest;
}

}  // namespace torchcairn
