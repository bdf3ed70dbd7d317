#include "restore/native_source.h"

#include <algorithm>
#include <deque>

#include "base/limits.h"
#include "base/text.h"
#include "engine/reordered_array.h"
#include "format/assets.h"
#include "format/deltas.h"
#include "format/exposure.h"
#include "format/hash.h"
#include "format/names.h"
#include "format/save_files.h"
#include "layout/box.h"
#include "layout/box_index.h"
#include "restore/merged_counts.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Requests for tensors that are stored in their memory order, as if that were their own.
struct ReorderedRequests {
  std::deque<ReorderedArray> arrays;
  std::deque<ReadRequest> requests;

  const ReadRequest& add(const ReadRequest& request, const MemoryOrder& order) {
    ReadRequest& turned = requests.emplace_back(request);
    if (request.array != nullptr) turned.array = &arrays.emplace_back(*request.array, order);
    for (Block& block : turned.blocks)
      block = {in_order(block.box, order), in_order(block.local_origin, order)};
    return turned;
  }
};

}  // namespace

void NativeSource::explain(const CheckpointError& error) const {
  const ErrorKind kind = error.kind();
  if (kind != ErrorKind::kCorruption && kind != ErrorKind::kNotFound && kind != ErrorKind::kStorage)
    return;
  if (current_save_id(directory_) != summary().save_id) {
    throw ReplacedError(directory_.quoted() +
                        " was replaced or deleted while it was being read. Open it again");
  }
  if (kind == ErrorKind::kNotFound) throw CorruptionError(std::string(error.message()));
}

NativeSource::NativeSource(Location directory)
    : directory_(std::move(directory)), manifest_(directory_) {}

const Graph& NativeSource::graph() {
  if (!has_looked_for_common_) common_ = common_graph(graph_by_rank());
  has_looked_for_common_ = true;
  return common_ ? common_->graph : graph_by_rank();
}

const Graph& NativeSource::graph_by_rank() {
  return *unless_replaced([&] { return &manifest_.graph(); });
}

const std::vector<DataFile>& NativeSource::files() {
  files_ = unless_replaced([&] { return &manifest_.table().files; });
  return *files_;
}

std::shared_ptr<const OpenFile> NativeSource::open(uint32_t file) {
  return held_.get(directory_, (*files_)[file]);
}

Chain* NativeSource::chain() {
  if (!chain_ && summary().needs_base()) chain_.emplace(directory_, manifest_, held_);
  return chain_ ? &*chain_ : nullptr;
}

PieceFiles& NativeSource::decoded_files() {
  files();
  return chain() != nullptr ? chain()->files() : *this;
}

void NativeSource::read_resting_on(HeldStep held, const std::function<void()>& read) {
  rest_on(std::move(held));
  try {
    read();
  } catch (const CorruptionError&) {
    if (!shortcut_) throw;
    shortcut_.reset();
    read();
  }
  shortcut_.reset();
}

void NativeSource::rest_on(HeldStep held) {
  shortcut_.reset();
  try {
    if (summary().delta && !held.identity.empty() && !held.tensors.empty())
      shortcut_.emplace(directory_, manifest_, held_, std::move(held));
  } catch (const CorruptionError&) {
    return;  // An ordinary read may not need what is wrong.
  }
}

Source::Reading NativeSource::prepare(std::span<const ReadRequest> requests,
                                      const IoOptions& options) {
  files();
  const Graph& saved = graph_by_rank();
  std::vector<const ReadRequest*> ordered;
  std::vector<const ReadRequest*> merged;
  for (const ReadRequest& request : requests)
    (request.tensor < saved.tensors.size() ? ordered : merged).push_back(&request);
  // In the order of the index, so that each of its sections is parsed once.
  std::ranges::sort(ordered, {}, &ReadRequest::tensor);

  const auto readers = std::make_shared<std::deque<PieceReader>>();
  const auto reordered = std::make_shared<ReorderedRequests>();
  unless_replaced([&] {
    std::map<Chain*, std::vector<const ReadRequest*>> by_chain;
    for (const ReadRequest* request : ordered)
      by_chain[chain_for(request->tensor)].push_back(request);
    for (const auto& [chain, own] : by_chain) {
      PieceReader& reader =
          readers->emplace_back(chain != nullptr ? chain->files() : *this, options);
      for (const ReadRequest* request : own) {
        const TensorSpec& spec = saved.tensors[request->tensor];
        const std::span<const Piece> pieces =
            chain != nullptr ? chain->pieces(request->tensor) : manifest_.pieces(request->tensor);
        if (pieces.size() != 1 || !is_in_memory_order((*files_)[pieces[0].file], spec)) {
          reader.add(*request, spec.stored_dtype, pieces);
          continue;
        }
        Piece whole = pieces[0];
        whole.box = in_order(whole.box, spec.order);
        reader.add(reordered->add(*request, spec.order), spec.stored_dtype, {&whole, 1});
      }
      if (chain != nullptr) chain->check_files(own, Workload::plan(options, traits()).threads);
      reader.check_files();
    }
  });
  return [this, readers, reordered, merged, options] {
    unless_replaced([&] { std::ranges::for_each(*readers, &PieceReader::run); });
    for (const ReadRequest* request : merged)
      read_merged(*this, common_.value().merged.at(request->tensor), *request, options);
  };
}

std::vector<Box> NativeSource::stored_boxes(TensorId tensor) {
  std::vector<Box> boxes;
  if (tensor >= graph_by_rank().tensors.size()) return boxes;
  for (const Piece& piece : unless_replaced([&] { return manifest_.pieces(tensor); })) {
    if (is_in_memory_order(files()[piece.file], graph_by_rank().tensors[tensor])) return {};
    boxes.push_back(piece.box);
  }
  return boxes;
}

Source::Reading NativeSource::prepare_ranges(std::span<const StoredRange> ranges,
                                             IoOptions options) {
  files();
  // So that a thread takes whole blocks. They land where they are wanted, in no buffer.
  options.threads = Workload::plan(options, traits()).threads;
  options.memory_budget = options.threads * 8 * kBlockSize;
  const auto readers = std::make_shared<std::map<Chain*, PieceReader>>();
  const auto arrays = std::make_shared<std::deque<HostArray>>();
  unless_replaced([&] {
    for (const auto& [tensor, key, box, offset, out] : ranges) {
      Chain* const chain = chain_for(tensor);
      const std::span<const Piece> pieces =
          chain != nullptr ? chain->pieces(tensor) : manifest_.pieces(tensor);
      readers->try_emplace(chain, chain != nullptr ? chain->files() : *this, options)
          .first->second.add_bytes(
              *std::ranges::find(pieces, box, &Piece::box), key,
              graph_by_rank().tensors[tensor].stored_dtype, offset,
              arrays->emplace_back(out.data(), DType::kUInt8, Shape{std::ssize(out)}));
    }
    for (PieceReader& reader : std::views::values(*readers)) reader.check_files();
  });
  return [this, readers, arrays] {
    unless_replaced(
        [&] { std::ranges::for_each(std::views::values(*readers), &PieceReader::run); });
  };
}

std::set<uint32_t> NativeSource::files_for(const ReadPlan& plan) {
  std::vector<const ReadRequest*> requests;
  for (const ReadRequest& request : plan.requests) requests.push_back(&request);
  std::ranges::sort(requests, {}, &ReadRequest::tensor);
  std::set<uint32_t> needed;
  for (const ReadRequest* request : requests) {
    const BoxIndex blocks = BoxIndex::of(request->blocks);
    for (const Piece& piece : manifest_.pieces(request->tensor)) {
      if (!needed.contains(piece.file) && !blocks.meeting(piece.box).empty())
        needed.insert(piece.file);
    }
  }
  return needed;
}

std::string NativeSource::digest(TensorId tensor) {
  const TensorSpec& spec = graph_by_rank().tensors[tensor];
  files();
  std::string outline = formatted("{} {}", spec.to_string(), dtype_name(spec.stored_dtype));
  unless_replaced([&] {
    Chain* const chain = chain_for(tensor);
    PieceFiles& files = chain != nullptr ? chain->files() : *this;
    for (const Piece& piece : chain != nullptr ? chain->pieces(tensor) : manifest_.pieces(tensor)) {
      const uint64_t size = volume(piece.box.shape) * element_size(spec.stored_dtype);
      outline += box_text(piece.box);
      outline.append(files.open(piece.file)->hashes, piece.first_chunk * kHashSize,
                     chunk_count(size, files.chunk_size(piece.file)) * kHashSize);
    }
  });
  return hash_of(outline);
}

FileCopy NativeSource::copy_of(uint32_t file) {
  if (extents_.empty()) extents_ = extents_of(manifest_.read_all());
  return {files().at(file), extents_.at(file), 4 * kMiB};
}

void NativeSource::verify_frame(uint32_t file) {
  if (files().at(file).is_delta()) copy_of(file).check(directory_ / files()[file].name);
  if (files()[file].is_torch_file())
    copy_of(file).check_frame(*open(file)->file, directory_ / files()[file].name);
}

void NativeSource::verify(const IoOptions& options) {
  unless_replaced([&] {
    manifest_.verify_sections();
    verify_tensors(options);
    for (uint32_t file = 0; file < files().size(); ++file) verify_frame(file);
    for (const AssetFile& asset : assets()) stream_asset(asset, [](std::string_view) {});
    if (summary().exposes_files) check_exposed_weights(directory_);
  });
}

void NativeSource::hold() {
  held_.hold(directory_, files());
  try {
    if (chain() != nullptr) chain()->hold();
  } catch (const CorruptionError&) {
    return;  // Whoever reads a tensor will hear of it.
  }
}

void NativeSource::close_files() {
  shortcut_.reset();
  chain_.reset();
  held_.clear();
  manifest_.close();
}

Location NativeSource::assets_directory() const {
  return directory_ / assets_name(summary().save_id);
}

std::vector<AssetFile> NativeSource::assets() {
  return unless_replaced([&] { return manifest_.table().assets; });
}

void NativeSource::stream_asset(const AssetFile& asset,
                                const std::function<void(std::string_view)>& take) {
  unless_replaced([&] { stream_asset_file(assets_directory(), asset, take); });
}

Omissions NativeSource::omissions() {
  const std::vector<AssetFile> own = assets();
  Omissions others;
  for (const FileInfo& entry : directory_.list()) {
    if (entry.name != kManifestName && !save_id_of(entry.name) &&
        std::ranges::none_of(
            own, [&](const AssetFile& it) { return split(it.name, '/')[0] == entry.name; }) &&
        std::ranges::count(files(), entry.name, &DataFile::exposed_as) == 0)
      others[formatted("[file {}]", entry.name)] = "it was put there after the save";
  }
  return others;
}

}  // namespace torchcairn
