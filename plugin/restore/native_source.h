#pragma once

#include <set>

#include "format/file_copy.h"
#include "format/manifest.h"
#include "graph/ranks.h"
#include "restore/chain.h"
#include "restore/source.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// A checkpoint in torchcairn's own format. Damage is a CorruptionError, unless the checkpoint has
// been replaced or deleted since it was opened: that is a ReplacedError.
class NativeSource final : public Source, public PieceFiles {
 public:
  explicit NativeSource(Location directory);

  std::string path() const override { return directory_.path(); }
  const Summary& summary() const override { return manifest_.summary(); }
  const Graph& graph() override;
  const Graph& graph_by_rank() override;
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override;
  void verify(const IoOptions& options) override;
  void hold() override;
  // From now on it can give only what the manifest holds of the graph and the files.
  void close_files();
  std::vector<AssetFile> assets() override;
  bool exposes_assets() override { return manifest_.table().exposes_assets; }
  Location asset_file(const AssetFile& asset) override { return assets_directory() / asset.name; }
  void stream_asset(const AssetFile& asset,
                    const std::function<void(std::string_view)>& take) override;
  Omissions omissions() override;

  // While `read` runs, the tensors that `held` has an earlier version of are made from that, if
  // deltas lead from there to here. What it has is only believed to be the base: if the checksums
  // of the result say otherwise, `read` runs again without it.
  void read_resting_on(HeldStep held, const std::function<void()>& read);

  // The boxes in which a tensor is stored in row-major order. None if it is stored otherwise.
  std::vector<Box> stored_boxes(TensorId tensor);
  // Some of the bytes of such a box, from `offset` in it on.
  struct StoredRange {
    TensorId tensor = kNoId;
    std::string_view key;
    Box box;
    uint64_t offset = 0;
    MutableBytes out;
  };
  // As prepare(). If the ranges begin and end with blocks, each block is decoded once, so `out` may
  // be where the held step has its base.
  Reading prepare_ranges(std::span<const StoredRange> ranges, IoOptions options);

  // The methods below are of the files as they are stored.
  FileSystemTraits traits() const override { return directory_.fs().traits(); }
  std::string path(uint32_t file) const override {
    return (directory_ / (*files_)[file].name).path();
  }
  uint32_t chunk_size(uint32_t file) const override { return (*files_)[file].chunk_size; }
  std::shared_ptr<const OpenFile> open(uint32_t file) override;

  // The files in which its pieces can be read, also those that are differences.
  PieceFiles& decoded_files();

  // The numbers of the data files that the plan reads. It opens none.
  std::set<uint32_t> files_for(const ReadPlan& plan);
  // Equal for tensors that are stored alike and hold the same bytes. It reads none of those.
  std::string digest(TensorId tensor);

  // For checking or copying all of a data file. It must not outlive this.
  FileCopy copy_of(uint32_t file);
  // What verifying its pieces leaves out of a torch.save file or a delta file.
  void verify_frame(uint32_t file);

  // Call before the methods of PieceFiles.
  const std::vector<DataFile>& files();
  ManifestReader& manifest() { return manifest_; }

  // For work that reads its files: tells damage from a replacement.
  auto unless_replaced(const auto& work) const {
    try {
      return work();
    } catch (const CheckpointError& error) {
      explain(error);
      throw;
    }
  }

 private:
  // Throws a better error, if there is one.
  void explain(const CheckpointError& error) const;
  void rest_on(HeldStep held);
  // Null if the step is whole.
  Chain* chain();
  Chain* chain_for(TensorId tensor) {
    return shortcut_ && shortcut_->can_read(tensor) ? &*shortcut_ : chain();
  }
  Location assets_directory() const;

  Location directory_;
  ManifestReader manifest_;
  bool has_looked_for_common_ = false;
  std::optional<CommonGraph> common_;
  const std::vector<DataFile>* files_ = nullptr;
  HeldFiles held_;
  std::optional<Chain> chain_;
  std::optional<Chain> shortcut_;  // To the step that is held.
  std::vector<std::vector<Extent>> extents_;
};

}  // namespace torchcairn
