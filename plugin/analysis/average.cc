#include "analysis/average.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "analysis/numbers.h"
#include "analysis/slab_batch.h"
#include "base/dtype.h"
#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "engine/range_check.h"
#include "format/hash.h"
#include "graph/published.h"
#include "interop/hub/configs.h"
#include "interop/hub/side_files.h"
#include "layout/box.h"
#include "restore/load.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr size_t kWidestElement = 2 * sizeof(double);

void check_weights(const std::vector<double>& weights, size_t source_count) {
  if (source_count < 2)
    throw InvalidArgumentError("an average takes several checkpoints, or several steps of a run");
  if (weights.size() != source_count) {
    throw InvalidArgumentError(
        formatted("there are {} weights for {} checkpoints", weights.size(), source_count));
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!(total > 0 && std::isfinite(total)))
    throw InvalidArgumentError("the weights must be finite, and add up to more than zero");
}

// Eight-bit floating-point numbers mean nothing without their scales.
bool can_be_averaged(DType dtype) {
  return (is_floating(dtype) || is_complex(dtype)) && element_size(dtype) > 1;
}

struct SelectedTensor {
  TensorId id = kNoId;
  bool is_part = false;
};

std::map<std::string, SelectedTensor> selected_tensors(Source& source, const Selection& selection) {
  std::map<std::string, SelectedTensor> found;
  for (const KeyEntry& entry : walk_keys(source.graph())) {
    const Vertex& vertex = source.graph().vertices[entry.vertex];
    if (vertex.tensor != kNoId && vertex.type_name != kNumbersType &&
        selection.takes_leaf(entry.key))
      found[entry.key] = {vertex.tensor, entry.is_part};
  }
  return found;
}

// By their names.
std::map<std::string, std::string> hashes_of_side_weights(Source& source) {
  std::map<std::string, std::string> hashes;
  for (const AssetFile& asset : hub::weights_among_assets(source)) {
    std::string& hash = hashes[asset.name];
    source.stream_asset(asset, [&](std::string_view part) { hash += hash_of(part); });
  }
  return hashes;
}

// An average takes its side files from the last checkpoint.
void check_side_weights_agree(const std::vector<std::shared_ptr<Source>>& sources) {
  const auto own = hashes_of_side_weights(*sources.back());
  for (const auto& source : std::span(sources).first(own.empty() ? 0 : sources.size() - 1)) {
    auto theirs = hashes_of_side_weights(*source);
    for (const auto& [name, hash] : own) {
      if (theirs[name] == hash) continue;
      throw MismatchError(formatted(
          "cannot average {} and {}: they have further weights in {}, which differ. Average each "
          "file of weights by itself",
          quote(source->path()), quote(sources.back()->path()), quote(name)));
    }
  }
}

void check_adapters_agree(const std::vector<std::shared_ptr<Source>>& sources) {
  const auto scaling_of = [](Source& source) {
    const std::vector<AssetFile> assets = source.assets();
    const auto config = std::ranges::find(assets, hub::kAdapterConfig, &AssetFile::name);
    return config == assets.end() ? "" : hub::adapter_scaling(source.read_asset(*config));
  };
  const std::string own = scaling_of(*sources.back());
  for (const auto& source : sources) {
    const std::string theirs = scaling_of(*source);
    if (own.empty() || theirs.empty() || own == theirs) continue;
    throw MismatchError(formatted(
        "cannot average {} and {}: their adapters are scaled differently, by {} and {}",
        quote(source->path()), quote(sources.back()->path()), printable(theirs), printable(own)));
  }
}

class AverageSource final : public Source {
 public:
  AverageSource(std::vector<std::shared_ptr<Source>> sources, std::vector<double> weights,
                const ConvertRequest& options)
      : sources_(std::move(sources)),
        weights_(std::move(weights)),
        summary_(last().summary()),
        graph_(last().graph()),
        room_(std::clamp(options.io.memory_budget / 8, kMiB / 8, 16 * kMiB)) {
    summary_.record.reset();
    const PublishedForms forms(graph_);
    const Selection selection = options.keys.resolved(graph_).selection();
    const auto own = selected_tensors(last(), selection);
    for (const auto& source : sources_) {
      source->check_readable(selection);
      source->check_shapes_known();
      // The mean of an average is spoilt if that was never updated in any one of the sources.
      if (auto key = recorded_weights_key(*source); key && key != source->summary().inference)
        summary_.inference = std::move(key);
      pair_tensors(*source, selected_tensors(*source, selection), own);
    }
    for (const auto& [key, tensor] : own) {
      TensorSpec& spec = graph_.tensors[tensor.id];
      const bool is_count = spec.shape.empty() && last_segment(key) == "step";
      // Integers outside the weights are such as a generator's state, and have no mean.
      must_agree_[tensor.id] =
          tensor.is_part || is_floating(spec.dtype) ||
          (!spec.shape.empty() && is_under(key, summary_.inference.value_or("")));
      if (is_count) must_agree_[tensor.id] = false;
      if (tensor.is_part || is_count || !can_be_averaged(spec.dtype)) continue;
      is_averaged_[tensor.id] = true;
      // So that a mean is rounded only once.
      if (options.dtype && is_floating(spec.dtype) && !spec.shape.empty())
        spec.dtype = forms.stays_float32(key, *options.dtype) ? DType::kFloat32 : *options.dtype;
      if (options.dtype || options.to != Format::kTorchcairn) spec.stored_dtype = spec.dtype;
    }
  }

  std::string path() const override { return last().path(); }
  const Summary& summary() const override { return summary_; }
  const Graph& graph() override { return graph_; }
  Omissions omissions() override { return last().omissions(); }
  Omissions stand_ins() const override { return last().stand_ins(); }
  std::vector<AssetFile> assets() override { return last().assets(); }
  Location asset_file(const AssetFile& asset) override { return last().asset_file(asset); }

  void stream_asset(const AssetFile& asset,
                    const std::function<void(std::string_view)>& take) override {
    last().stream_asset(asset, take);
  }

  void hold() override {
    for (const auto& source : sources_) source->hold();
  }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    return [this, requests, options] {
      for (const ReadRequest& request : requests) {
        for (const Block& block : request.blocks) {
          for_each_slab(block.box, static_cast<int64_t>(room_ / kWidestElement),
                        [&](const Box& slab) { read_slab(request, block, slab, options); });
        }
      }
    };
  }

 private:
  Source& last() const { return *sources_.back(); }

  void pair_tensors(Source& source, const std::map<std::string, SelectedTensor>& theirs,
                    const std::map<std::string, SelectedTensor>& own) {
    const auto fail = [&](const std::string& key, const std::string& complaint) {
      return MismatchError(formatted("cannot average {} and {}: {} {}. Select what they share",
                                     quote(source.path()), quote(path()), key_text(key),
                                     complaint));
    };
    for (const auto& [key, tensor] : theirs) {
      if (!tensor.is_part && !own.contains(key)) throw fail(key, "is only in the first");
    }
    std::vector<TensorId>& twins = twins_.emplace_back(graph_.tensors.size(), kNoId);
    for (const auto& [key, tensor] : own) {
      const auto twin = theirs.find(key);
      if (tensor.is_part &&
          (twin == theirs.end() ||
           source.graph().tensors[twin->second.id].shape != graph_.tensors[tensor.id].shape))
        refuse_to_mix(parent_key(key));
      if (twin == theirs.end()) throw fail(key, "is only in the second");
      const TensorSpec& a = source.graph().tensors[twin->second.id];
      const TensorSpec& b = graph_.tensors[tensor.id];
      const bool is_number = can_be_averaged(a.dtype) && can_be_averaged(b.dtype) &&
                             is_complex(a.dtype) == is_complex(b.dtype);
      if (a.shape != b.shape || (a.dtype != b.dtype && !is_number))
        throw fail(key, formatted("is {} and {}", a.to_string(), b.to_string()));
      const TensorId known = std::exchange(twins[tensor.id], twin->second.id);
      if (known != kNoId && known != twin->second.id &&
          !same_contents(source, known, twin->second.id, {}))
        throw fail(key, "is tied only in the second");
    }
  }

  void read_slab(const ReadRequest& request, const Block& block, const Box& slab,
                 const IoOptions& options) {
    const auto read = [&](size_t source) {
      const TensorId tensor =
          source + 1 == sources_.size() ? request.tensor : twins_[source][request.tensor];
      // The last one's elements have to outlast the others'.
      HostMemory& memory = source + 1 == sources_.size() ? last_slab_ : other_slab_;
      HostArray array(memory.get(), sources_[source]->graph().tensors[tensor].stored_dtype,
                      slab.shape);
      const ReadRequest own{tensor, request.key, &array, {{slab, whole(slab.shape).origin}}};
      sources_[source]->read({&own, 1}, options);
      return Elements{array.dtype(), memory.get()};
    };
    const auto count = static_cast<size_t>(volume(slab.shape));
    const DType dtype = graph_.tensors[request.tensor].stored_dtype;
    const std::byte* result = nullptr;
    if (is_averaged_[request.tensor]) {
      result = mean_of(read, dtype, count, Workload::plan(options, {}).threads);
      const DType wide = is_complex(dtype) ? DType::kComplex128 : DType::kFloat64;
      check_none_overflows(request.key,
                           std::as_bytes(std::span(sums_)).first(count * element_size(wide)), wide,
                           dtype);
    } else {
      result = read(sources_.size() - 1).data;
      for (size_t i = 0; must_agree_[request.tensor] && i + 1 < sources_.size(); ++i) {
        const Elements other = read(i);
        if (other.dtype != dtype ||
            std::memcmp(other.data, result, count * element_size(dtype)) != 0)
          refuse_to_mix(request.key);
      }
    }
    if (request.array == nullptr) return;
    // NOLINTNEXTLINE(*-const-cast): it is only read.
    const auto view = HostView::dense(const_cast<std::byte*>(result), dtype, slab.shape);
    copy_in(*request.array, translate(slab, block.box.origin, block.local_origin), view);
  }

  const std::byte* mean_of(const std::function<Elements(size_t)>& read, DType dtype, size_t count,
                           size_t threads) {
    const size_t parts = is_complex(dtype) ? 2 : 1;
    const auto in_blocks = [&](const auto& work) {
      parallel_for((count + kElementsPerJob - 1) / kElementsPerJob, threads,
                   [&](size_t job, size_t) {
                     const size_t end = std::min((job + 1) * kElementsPerJob, count);
                     for (size_t at = job * kElementsPerJob; at < end; at += kElementsPerBlock)
                       work(at, std::span(sums_).subspan(
                                    at * parts, std::min(kElementsPerBlock, end - at) * parts));
                   });
    };
    sums_.assign(count * parts, -0.0);  // Adding to 0.0 would lose the sign of a zero.
    for (size_t i = 0; i < sources_.size(); ++i) {
      if (weights_[i] == 0) continue;  // Not even its NaNs count.
      in_blocks([elements = read(i), weight = weights_[i]](size_t at, std::span<double> sums) {
        std::array<double, 2 * kElementsPerBlock> wide;  // NOLINT(*-member-init): widen() fills it.
        widen(elements.dtype, elements.at(at), std::span(wide.data(), sums.size()));
        for (size_t k = 0; k < sums.size(); ++k) sums[k] += weight * wide[k];
      });
    }
    const double total = std::accumulate(weights_.begin(), weights_.end(), 0.0);
    means_.resize(count * element_size(dtype));
    in_blocks([&](size_t at, std::span<double> sums) {
      for (double& sum : sums) sum /= total;
      narrow(sums, dtype, means_.data() + at * element_size(dtype));
    });
    return means_.data();
  }

  [[noreturn]] static void refuse_to_mix(std::string_view key) {
    throw MismatchError(
        formatted("cannot average {}, which differs between the checkpoints: it holds integers, is "
                  "quantized or is made of parts. Exclude it, or dequantize the models first",
                  key_text(key)));
  }

  std::vector<std::shared_ptr<Source>> sources_;
  std::vector<double> weights_;
  Summary summary_;
  Graph graph_;
  size_t room_;
  std::vector<bool> is_averaged_ = std::vector<bool>(graph_.tensors.size());
  std::vector<bool> must_agree_ = is_averaged_;  // Of the tensors that are not averaged.
  std::vector<std::vector<TensorId>> twins_;     // For each source, its ids by those of the last.
  HostMemory last_slab_ = allocate_pages(room_);
  HostMemory other_slab_ = allocate_pages(room_);
  std::vector<double> sums_;
  std::vector<std::byte> means_;
};

}  // namespace

std::shared_ptr<Source> average_source(std::vector<std::shared_ptr<Source>> sources,
                                       std::vector<double> weights, const ConvertRequest& options) {
  if (weights.empty()) weights.assign(sources.size(), 1);
  check_weights(weights, sources.size());
  check_side_weights_agree(sources);
  check_adapters_agree(sources);
  return std::make_shared<AverageSource>(std::move(sources), std::move(weights), options);
}

}  // namespace torchcairn
