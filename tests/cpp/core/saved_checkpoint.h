#pragma once

#include "core/host_state.h"
#include "core/manifest_frame.h"
#include "format/manifest.h"

namespace torchcairn::test {

// A small checkpoint on disk, and ways to tamper with it.
class SavedCheckpoint : public ::testing::Test {
 protected:
  SavedCheckpoint() { save(path_, 7); }

  static void save(const std::string& path, int32_t number) {
    numbered_state(number)->save(path, {.assets = {{"notes", Asset::bytes("hello")}}});
  }

  void verify() const { verify_checkpoint(opener_for(path_), {}); }
  Loaded load() const { return load_state(opener_for(path_), {}, {}, new_host_array); }

  Manifest manifest() const {
    ManifestReader reader(Location::resolve(path_));
    Manifest manifest{reader.summary(), reader.graph(), reader.table(), {}};
    for (TensorId tensor = 0; tensor < manifest.graph.tensors.size(); ++tensor) {
      const auto pieces = reader.pieces(tensor);
      manifest.pieces.emplace_back(pieces.begin(), pieces.end());
    }
    return manifest;
  }

  // Both write the manifest again with correct checksums.
  void rewrite(const std::function<void(Manifest&)>& change) const {
    Manifest changed = manifest();
    change(changed);
    set_contents(manifest_, encode_manifest(changed));
  }
  void patch_frame(size_t offset, char byte) const {
    std::string bytes = contents_of(manifest_);
    bytes[offset] = byte;
    set_contents(manifest_, with_sound_frame(bytes));
  }

  TempDirectory directory_;
  std::string path_ = directory_ / "checkpoint";
  std::string manifest_ = path_ + "/manifest.pb";
};

}  // namespace torchcairn::test
