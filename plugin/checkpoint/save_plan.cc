#include "checkpoint/save_plan.h"

#include <algorithm>
#include <unordered_set>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "checkpoint/outline.h"
#include "checkpoint/plain_files.h"
#include "checkpoint/source.h"
#include "format/hash.h"
#include "format/little_endian.h"
#include "graph/fit.h"
#include "graph/inference.h"
#include "layout/box.h"
#include "layout/coverage.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A replica larger than this is written by several of its holders.
constexpr uint64_t kLargestUndividedReplica = 16 * kMiB;

void check_key_exists(const std::vector<KeyEntry>& entries, const std::string& key,
                      std::string_view option) {
  if (std::ranges::any_of(entries, [&](const KeyEntry& entry) { return is_under(entry.key, key); }))
    return;
  throw InvalidArgumentError(
      formatted("{} names {}, but the state has no such key", option, quote(key)));
}

// Two values may have one key for as long as they are equal.
bool values_share_a_key(const Graph& graph, const std::vector<KeyEntry>& entries) {
  std::unordered_set<std::string_view> keys;
  return std::ranges::any_of(entries, [&](const KeyEntry& entry) {
    return is_plain_value(graph.nodes[entry.node]) && !keys.insert(entry.key).second;
  });
}

}  // namespace

void SavePlanner::add_offer(int rank, const Offer& offer) {
  std::vector<GraphUnion::TensorLink> links = union_.add(offer.graph, rank, offer.generators);
  std::ranges::sort(links, {}, &GraphUnion::TensorLink::local);
  std::string replicas;
  for (uint32_t index = 0; index < offer.holdings.size(); ++index) {
    const Holding& holding = offer.holdings[index];
    const auto targets =
        std::ranges::equal_range(links, holding.tensor, {}, &GraphUnion::TensorLink::local);
    for (const GraphUnion::TensorLink& link : targets) {
      if (link.merged >= claims_.size()) claims_.resize(link.merged + 1);
      claims_[link.merged].push_back({holding, index, rank});
      if (holding.digest.empty()) continue;
      append_fixed(replicas, link.merged);
      for (const int64_t start : holding.box.origin) append_fixed(replicas, start);
      for (const int64_t size : holding.box.shape) append_fixed(replicas, size);
    }
    // A digest that stands for nothing, or for several tensors, is not the same as one of those.
    is_repeatable_ &= holding.digest.empty() || targets.size() == 1;
  }
  note_contribution(offer, replicas);
}

void SavePlanner::note_contribution(const Offer& offer, std::string_view replicas) {
  const auto links_by_place = [&](const std::function<bool(NodeId)>& is_chosen) {
    GraphUnion::NodeLinks links = union_.node_links(is_chosen);
    NodeId next = 0;
    NodeId place = 0;
    for (NodeId& own : std::views::keys(links)) {
      for (; next < own; ++next) place += is_chosen(next) ? 1 : 0;
      own = place;
    }
    return links;
  };
  contributions_.push_back(
      {links_by_place([&](NodeId id) { return is_plain_value(offer.graph.nodes[id]); }),
       links_by_place([&](NodeId id) { return offer.generators.contains(id); }),
       hash_of(replicas)});
}

SavePlan SavePlanner::plan(const SaveOptions& options) && {
  Graph& graph = manifest_.graph;
  graph = union_.finish();
  const std::vector<KeyEntry> entries = walk_keys(graph);
  check_keys_differ(graph, entries);
  for (const auto& [prefix, dtype] : options.store_as)
    check_key_exists(entries, prefix, "store_as");
  narrow_dtypes(manifest_.graph, entries, options.store_as);
  if (options.inference) check_key_exists(entries, *options.inference, "inference");
  manifest_.summary.inference =
      options.inference ? options.inference : default_inference_key(graph, entries);
  std::vector<PlainFile> plain_files = choose_plain_files(graph, entries, options.safetensors);
  is_in_plain_file_.assign(graph.tensors.size(), false);
  for (const PlainFile& file : plain_files) {
    for (const PlainFile::Tensor& tensor : file.tensors) is_in_plain_file_[tensor.id] = true;
  }

  std::vector<std::vector<Claim>> by_final_id(graph.tensors.size());
  for (TensorId provisional = 0; provisional < claims_.size(); ++provisional) {
    std::vector<Claim>& claims = by_final_id[union_.final_id(provisional)];
    if (claims.empty()) {
      claims = std::move(claims_[provisional]);
    } else {
      std::ranges::move(claims_[provisional], std::back_inserter(claims));
    }
  }
  claims_ = std::move(by_final_id);

  loads_.assign(duties_.size(), 0);
  const auto keys = tensor_keys(graph, entries);
  std::vector<Replicas> shared;
  for (TensorId tensor = 0; tensor < claims_.size(); ++tensor)
    check(tensor, keys[tensor].value_or(""), options.check_replicas, shared);
  std::vector<std::string> differing;
  for (TensorId tensor = 0; tensor < claims_.size(); ++tensor) {
    if (graph.tensors[tensor].differed) differing.push_back(quote(keys[tensor].value_or("")));
  }
  if (!differing.empty()) {
    log_warning(
        formatted("these differ between ranks, and only the lowest rank's are saved: {}. {}",
                  join_first(differing, 10), kTagAdvice));
  }
  share_out(shared);
  for (std::vector<Duty>& duties : duties_) std::ranges::stable_sort(duties, {}, &Duty::holding);
  claims_ = {};
  if (!is_repeatable_ || union_.is_irregular() || !differing.empty() ||
      values_share_a_key(graph, entries)) {
    contributions_.clear();
  }
  return {std::move(duties_), std::move(manifest_), std::move(plain_files),
          std::move(contributions_)};
}

// Scalars keep their type: a step count in bfloat16 would stop at 256. So do the parts of a
// composite tensor, which have to agree with each other.
void narrow_dtypes(Graph& graph, const std::vector<KeyEntry>& entries,
                   const std::map<std::string, DType>& store_as) {
  for (const auto& [prefix, dtype] : store_as) {  // In this order, longer prefixes win.
    if (!is_floating(dtype)) {
      throw InvalidArgumentError(
          formatted("store_as takes floating-point types, not {}", dtype_name(dtype)));
    }
    for (const KeyEntry& entry : entries) {
      const TensorId tensor = graph.nodes[entry.node].tensor;
      if (tensor == kNoId || entry.is_part || !is_under(entry.key, prefix)) continue;
      TensorSpec& spec = graph.tensors[tensor];
      if (!is_floating(spec.dtype) || spec.shape.empty()) continue;
      spec.stored_dtype = element_size(dtype) < element_size(spec.dtype) ? dtype : spec.dtype;
    }
  }
}

void SavePlanner::check(TensorId tensor, std::string_view key, bool must_agree,
                        std::vector<Replicas>& shared) {
  std::vector<Claim>& claims = claims_[tensor];
  const auto order = [](const Claim& claim) { return std::tie(claim.holding.box, claim.rank); };
  if (!std::ranges::is_sorted(claims, {}, order)) std::ranges::sort(claims, {}, order);

  bool& differed = manifest_.graph.tensors[tensor].differed;
  std::vector<const Box*> boxes;
  std::vector<int> holders;
  for (auto first = claims.begin(), end = first; first != claims.end(); first = end) {
    bool is_buffer = false;
    const std::string& replicas = contributions_[first->rank].replicas;
    for (; end != claims.end() && end->holding.box == first->holding.box; ++end) {
      is_buffer |= end->holding.is_buffer;
      const std::string& digest = end->holding.digest;
      // A repeat compares ranks by one digest of all their replicas.
      is_repeatable_ &= digest.empty() || contributions_[end->rank].replicas == replicas;
      if (is_buffer || digest.empty() || first->holding.digest.empty() ||
          digest == first->holding.digest) {
        continue;
      }
      differed = true;
      if (!must_agree) continue;
      throw MismatchError(
          formatted("{} differs between ranks {} and {}. If it is meant to, wrap it in PerRank",
                    key_text(key), first->rank, end->rank));
    }
    boxes.push_back(&first->holding.box);
    holders.push_back(first->rank);
    const bool is_plain = is_in_plain_file_[tensor];
    if (is_plain &&
        (first->rank != 0 || first->holding.box.shape != manifest_.graph.tensors[tensor].shape))
      refuse_for_plain_file(key, "rank 0 does not hold it whole");
    if (is_plain || is_buffer || differed || end - first == 1) {
      give(*first, tensor, first->holding.box);
    } else {
      shared.push_back({tensor, {first, end}});
    }
  }
  if (const auto fault = check_coverage(whole(manifest_.graph.tensors[tensor].shape), boxes)) {
    const bool overlaps = fault->kind == CoverageFault::Kind::kOverlap;
    throw MismatchError(formatted(
        "the shards of {} do not make a whole: {}{}", key_text(key), fault->to_string(),
        overlaps ? formatted(", on ranks {} and {}", holders[fault->first], holders[fault->second])
                 : ". Every rank that holds a shard must take part in the save"));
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
    const size_t element = element_size(manifest_.graph.tensors[replicas.tensor].stored_dtype);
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
  const DType stored = manifest_.graph.tensors[tensor].stored_dtype;
  duties_[claim.rank].push_back({claim.index, tensor, stored, box});
  loads_[claim.rank] += volume(box.shape) * element_size(stored);
}

void SavePlan::begin(const SaveOptions& options) {
  manifest.summary.metadata = options.metadata;
  manifest.summary.exposes_files = options.expose_assets || !options.safetensors.empty();
  manifest.table.exposes_assets = options.expose_assets;
  manifest.pieces.resize(manifest.graph.tensors.size());
}

void SavePlan::keep_outline() {
  Manifest kept;
  kept.summary.inference = manifest.summary.inference;
  kept.graph = std::move(manifest.graph);
  manifest = std::move(kept);
  for (Node& node : manifest.graph.nodes) {
    if (is_plain_value(node)) node.value = {};
  }
}

void SavePlan::add_report(Report report) {
  std::vector<DataFile>& files = manifest.table.files;
  for (Piece& piece : report.pieces) {
    piece.file += static_cast<uint32_t>(files.size());
    manifest.pieces.at(piece.tensor).push_back(std::move(piece));
  }
  std::ranges::move(report.files, std::back_inserter(files));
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
  Summary& summary = manifest.summary;
  summary.time = seconds_since_1970();
  summary.world_size = static_cast<int>(duties.size());
  summary.producer = "torchcairn " TORCHCAIRN_VERSION;
  count_tensors(manifest.graph, summary);
  return manifest;
}

}  // namespace torchcairn
