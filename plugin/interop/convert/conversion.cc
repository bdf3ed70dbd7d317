#include "interop/convert/conversion.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "base/dtype.h"
#include "base/limits.h"
#include "base/text.h"
#include "engine/range_check.h"
#include "graph/exclusion.h"
#include "graph/partial_weights.h"
#include "graph/ranks.h"
#include "interop/foreign_keys.h"
#include "interop/foreign_source.h"
#include "interop/hub/names.h"
#include "interop/hub/side_files.h"
#include "layout/box.h"
#include "restore/load.h"
#include "restore/native_source.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// The source, with a lock: it serves one thread at a time, and a writer has several.
struct Feed {
  Source& source;
  const Assembler& assembler;
  IoOptions io;
  ArrayFactory make_array;
  std::mutex mutex{};
};

// A tensor of the source. It reads only into dense memory, which is all that writers ask for.
class SourceArray final : public Array {
 public:
  SourceArray(std::shared_ptr<Feed> feed, TensorId tensor, std::string key, DType stored_dtype,
              const TensorSpec& target)
      : Array(target.dtype, target.shape),
        feed_(std::move(feed)),
        tensor_(tensor),
        key_(std::move(key)),
        stored_dtype_(stored_dtype) {}

  void read(const Box& region, const HostView& out) const override {
    if (out.dtype == stored_dtype_) {
      HostArray target(out.data, out.dtype, region.shape);
      fill(target, region);
      return;
    }
    const size_t room = std::min(feed_->io.memory_budget / 4, 4 * kMiB);
    for_each_slab(region, static_cast<int64_t>(room / element_size(stored_dtype_)),
                  [&](const Box& slab) { cast(slab, region, out); });
  }

  void write(const Box& /*region*/, const HostView& /*in*/) override {
    throw UnsupportedError("the source of a conversion cannot be written");
  }

 private:
  void fill(Array& target, const Box& region) const {
    const ReadRequest request{tensor_, key_, &target, {{region, whole(region.shape).origin}}};
    const std::scoped_lock lock(feed_->mutex);
    feed_->assembler.prepare(feed_->source, {&request, 1}, feed_->io)();
  }

  void cast(const Box& slab, const Box& region, const HostView& out) const {
    const auto staged =
        feed_->make_array(stored_dtype_, slab.shape, Destination::kNew, nullptr, {});
    fill(*staged, slab);
    const Box place = translate(slab, region.origin, whole(slab.shape).origin);
    const Bytes elements(staged->host_view()->data,
                         volume(slab.shape) * element_size(stored_dtype_));
    check_none_overflows(key_, elements, stored_dtype_, out.dtype);
    staged->read(whole(slab.shape), out.from(place.origin));
  }

  std::shared_ptr<Feed> feed_;
  TensorId tensor_;
  std::string key_;
  DType stored_dtype_;
};

// Scalars keep their type, since a step count in bfloat16 would stop at 256. But a library casts
// those of its model.
TensorSpec target_spec(TensorSpec spec, const ConvertRequest& options, const PublishedForms& forms,
                       std::string_view key, bool is_published) {
  const bool is_cast =
      options.dtype && is_floating(spec.dtype) && (is_published || !spec.shape.empty());
  if (is_cast)
    spec.dtype = forms.stays_float32(key, *options.dtype) ? DType::kFloat32 : *options.dtype;
  if (is_cast || options.to != Format::kTorchcairn) spec.stored_dtype = spec.dtype;
  return spec;
}

void check_casts_no_codes(const Graph& graph, const std::vector<KeyEntry>& entries, DType dtype) {
  std::map<std::string, DType> dtypes;
  for (const KeyEntry& entry : entries) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    if (tensor != kNoId && !entry.is_part) dtypes[entry.key] = graph.tensors[tensor].dtype;
  }
  for (const auto& [codes, scales] : scaled_codes_among(dtypes)) {
    if (!is_floating(dtypes[codes]) || dtypes[codes] == dtype) continue;
    throw UnsupportedError(
        formatted("{} is quantized, and a cast to {} would not apply its scales {}. Leave out "
                  "dtype, or dequantize the weights with their own library",
                  key_text(codes), dtype_name(dtype), key_text(scales)));
  }
}

Source& held_for(const ConvertRequest& options, Source& source) {
  check_options(options);
  source.hold();
  return source;
}

}  // namespace

void check_options(const ConvertRequest& options) {
  Workload::plan(options.io, {});
  if (options.dtype && !is_floating(*options.dtype)) {
    throw InvalidArgumentError(
        formatted("dtype takes a floating-point type, not {}", dtype_name(*options.dtype)));
  }
  if (options.shard_size == 0) throw InvalidArgumentError("the shard size must be positive");
}

Conversion::Conversion(Source& source, const ConvertRequest& options)
    : source_(source),
      options_(options),
      io_(options.io),
      chosen_(held_for(options, source), options, /*is_for_library=*/false) {
  io_.memory_budget = std::max(io_.memory_budget / 2, kMiB);
  const IoOptions reading{.memory_budget = io_.memory_budget, .threads = io_.threads};
  const std::shared_ptr<Feed> feed(
      new Feed{source, chosen_.assembler.value(), reading, options.make_array});
  report.left_out = chosen_.left_out;
  for (const auto& [key, reason] : source.omissions()) {
    if (key.starts_with('[') || chosen_.selection.of(key) != Selected::kNo)
      report.left_out.emplace(key, reason);
  }

  Graph& graph = state_.graph = chosen_.graph;
  const std::vector<TensorId> saved = drop_unreachable(graph);
  const KeyIndex keys(graph);
  check_keys_differ(graph, keys.entries());
  if (options.dtype) check_casts_no_codes(graph, keys.entries(), *options.dtype);
  std::vector<bool> stays(saved.size());
  for (const KeyEntry& entry : keys.entries()) {
    const TensorId tensor = graph.vertices[entry.vertex].tensor;
    if (tensor != kNoId && keeps_its_dtype(state_.graph, entry)) stays[tensor] = true;
  }
  for (TensorId tensor = 0; tensor < saved.size(); ++tensor) {
    const std::string key(keys.key_of(tensor));
    const DType stored_dtype = graph.tensors[tensor].stored_dtype;
    TensorSpec& spec = graph.tensors[tensor];
    const bool is_published = chosen_.origins.contains(key);
    const std::string origin =
        is_published ? chosen_.origins.at(key) : join_keys(chosen_.weights_key, key);
    if (!stays[tensor]) spec = target_spec(spec, options, chosen_.forms, origin, is_published);
    if (spec.stored_dtype != stored_dtype && !options.make_array) {
      throw UnsupportedError(formatted("{} has to be cast from {} to {}, which needs PyTorch",
                                       key_text(key), dtype_name(stored_dtype),
                                       dtype_name(spec.stored_dtype)));
    }
    state_.tensors.push_back(
        {std::make_shared<SourceArray>(feed, saved[tensor], key, stored_dtype, spec)});
  }
  std::optional<std::string>& lone_key = chosen_.lone_key;
  const auto is_below_lone_key = [&](const Leaf& leaf) {
    return leaf.key != lone_key && is_under(leaf.key, lone_key.value_or(""));
  };
  if (lone_key && !std::ranges::all_of(leaves(), is_below_lone_key)) lone_key.reset();
  choose_assets();
}

void Conversion::choose_assets() {
  if (options_.dtype) hub::warn_of_weights_in_assets(source_, "cast");
  assets_ = source_.assets();
  if (!options_.for_inference) return;
  // The assets of another library's directory are whatever lies there, private files included.
  const bool were_chosen = dynamic_cast<NativeSource*>(&source_) != nullptr;
  std::erase_if(assets_, [&](const AssetFile& asset) {
    const bool is_for_training = hub::is_for_training(asset.name);
    if (!is_for_training && (were_chosen || hub::is_part_of_model(asset.name))) return false;
    report.left_out[formatted("[asset {}]", asset.name)] =
        is_for_training ? "only training needs it" : "it is no known part of a model";
    return true;
  });
}

std::vector<Conversion::Leaf> Conversion::leaves() const {
  const std::vector<KeyEntry> entries = walk_keys(state_.graph);
  std::vector<Leaf> found;
  std::unordered_set<std::string_view> seen;
  for (std::vector<EntryId> ahead = {0}; !ahead.empty();) {
    const KeyEntry& entry = entries[ahead.back()];
    ahead.pop_back();
    const Vertex& vertex = state_.graph.vertices[entry.vertex];
    if (vertex.is_leaf() && seen.insert(entry.key).second) found.push_back({entry.key, &vertex});
    for (EntryId id = entry.end_child; id > entry.first_child;) ahead.push_back(--id);
  }
  return found;
}

std::vector<std::vector<TensorId>> Conversion::shards(const std::vector<TensorId>& tensors) const {
  std::vector<std::vector<TensorId>> shards(1);
  uint64_t filled = 0;
  for (const TensorId tensor : tensors) {
    const uint64_t size = spec(tensor).stored_bytes();
    if (filled > 0 && size > 0 && filled + size > options_.shard_size) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += size;
  }
  return shards;
}

void Conversion::check_room(const Location& file, const std::vector<TensorId>& tensors) const {
  uint64_t size = kMaxHeaderBytes;
  for (const TensorId tensor : tensors) size += spec(tensor).stored_bytes();
  check_file_size(file, size, "Write a directory, with a smaller shard size");
}

void Conversion::start(const std::vector<TensorId>& tensors) {
  report.tensor_count = tensors.size();
  for (const TensorId tensor : tensors) report.tensor_bytes += spec(tensor).stored_bytes();
  if (io_.expect) io_.expect(report.tensor_bytes);
}

void Conversion::write(TensorId tensor, SliceStream& stream,
                       const std::function<void(Bytes)>& observe) const {
  const TensorSpec& target = spec(tensor);
  if (volume(target.shape) == 0) return;
  const Box all = whole(target.shape);
  const Array* array = state_.tensors[tensor].array.get();
  const TensorSlice slice{tensor, "", &target, target.stored_dtype, all, array, all.origin};
  stream.add(std::array{&slice}, [&](size_t, Bytes bytes) {
    observe(bytes);
    if (io_.progress) io_.progress(bytes.size());
  });
}

void Conversion::leave_out(const Leaf& leaf, const std::string& reason) {
  if (leaf.vertex->tensor != kNoId) refuse_to_drop(leaf.key, reason);
  report.left_out[leaf.key] = reason;
}

void Conversion::leave_out_metadata() {
  if (!source_.summary().metadata.is_none())
    report.left_out["[metadata]"] = "the format has no metadata";
}

void Conversion::leave_out_record() {
  if (source_.summary().record && options().keys.empty() && !options().for_inference)
    report.left_out["[step]"] = "the format has no record of a manager's step and metrics";
}

void Conversion::leave_out_assets() {
  for (const AssetFile& asset : assets_)
    report.left_out[formatted("[asset {}]", asset.name)] = "the destination has no side files";
}

void refuse_to_drop(std::string_view key, std::string_view reason) {
  throw UnsupportedError(formatted("cannot convert {}: {}. Exclude it, or choose another format",
                                   key_text(key), reason));
}

std::vector<TensorId> all_tensors(const Conversion& conversion) {
  std::vector<TensorId> tensors(conversion.state().tensors.size());
  std::iota(tensors.begin(), tensors.end(), 0);
  return tensors;
}

bool is_utf8(std::string_view text) {
  // printable() escapes invalid UTF-8, but ASCII controls too, so ASCII is masked first.
  std::string visible(text);
  std::ranges::replace_if(visible, [](unsigned char byte) { return byte < 0x80; }, 'x');
  return printable(visible) == visible;
}

void stream_to(const Location& file, const Workload& workload,
               const std::function<void(SliceStream&)>& fill) {
  const auto out = file.fs().write(file.path(), WriteMode::kCreate);
  SliceStream stream(workload, [&](std::span<const Bytes> runs) { out->append(runs); });
  fill(stream);
  stream.flush();
  out->finish();
}

}  // namespace torchcairn
