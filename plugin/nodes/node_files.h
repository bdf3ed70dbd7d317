// What one node has of a checkpoint that is spread over several.
#pragma once

#include <set>

#include "restore/source.h"

namespace torchcairn {

struct StoredFile {
  std::string name;  // Relative to the checkpoint.
  uint64_t size = 0;
};

// The data files, and then the assets. Ranks speak of a file by its place in this list.
std::vector<StoredFile> stored_files(const std::string& save_id, const FileTable& table);

// Whether the directory has a manifest that passes all its checksums.
bool has_sound_manifest(const Location& directory);

enum class CheckDepth : uint8_t { kSizes, kAssets, kContents };

struct FoundFiles {
  std::vector<uint32_t> sound;
  std::vector<Location> damaged;
};

// Looks at those of the files that are `wanted` and there. The manifest must be sound.
FoundFiles find_node_files(const Location& directory, const std::function<bool(uint32_t)>& wanted,
                           CheckDepth depth, const IoOptions& io);

}  // namespace torchcairn
