#include "nodes/node_files.h"

#include "base/text.h"
#include "engine/reader.h"
#include "format/names.h"
#include "restore/native_source.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A copy on a failing disk is as bad as a damaged one.
bool passes_checksums(const std::function<void()>& read) {
  try {
    read();
    return true;
  } catch (const CorruptionError&) {
    return false;
  } catch (const StorageError&) {
    return false;
  }
}

// Reads every byte of these data files.
std::set<uint32_t> find_damaged(NativeSource& source, const std::set<uint32_t>& among,
                                const IoOptions& io) {
  source.files();
  const std::vector<TensorSpec>& tensors = source.graph_by_rank().tensors;
  std::map<uint32_t, PieceReader> readers;
  for (const uint32_t file : among) readers.try_emplace(file, source, io);
  for (TensorId tensor = 0; tensor < tensors.size(); ++tensor) {
    for (const Piece& piece : source.manifest().pieces(tensor)) {
      if (among.contains(piece.file))
        readers.at(piece.file).add_to_verify(piece, "", tensors[tensor].stored_dtype);
    }
  }
  std::set<uint32_t> damaged;
  for (const uint32_t file : among) {
    const auto read = [&] {
      source.open(file);
      readers.at(file).check_files();
      readers.at(file).run();
      source.verify_frame(file);
    };
    if (!passes_checksums(read)) damaged.insert(file);
  }
  return damaged;
}

}  // namespace

std::vector<StoredFile> stored_files(const std::string& save_id, const FileTable& table) {
  std::vector<StoredFile> files;
  for (const DataFile& file : table.files) files.push_back({file.name, file.size});
  for (const AssetFile& asset : table.assets)
    files.push_back({formatted("{}/{}", assets_name(save_id), asset.name), asset.size});
  return files;
}

bool has_sound_manifest(const Location& directory) {
  return (directory / kManifestName).stat() &&
         passes_checksums([&] { ManifestReader(directory).verify_sections(); });
}

FoundFiles find_node_files(const Location& directory, const std::function<bool(uint32_t)>& wanted,
                           CheckDepth depth, const IoOptions& io) {
  NativeSource source(directory);
  const FileTable& table = source.manifest().table();
  const std::vector<StoredFile> files = stored_files(source.summary().save_id, table);
  std::vector<uint32_t> present;
  std::set<uint32_t> damaged;
  std::set<uint32_t> to_read;
  for (uint32_t file = 0; file < files.size(); ++file) {
    const auto info = wanted(file) ? (directory / files[file].name).stat() : std::nullopt;
    if (!info) continue;
    present.push_back(file);
    if (info->size != files[file].size ||
        !passes_checksums([&] { (directory / files[file].name).open(); })) {
      damaged.insert(file);
    } else if (depth == CheckDepth::kContents && file < table.files.size()) {
      to_read.insert(file);
    } else if (depth != CheckDepth::kSizes && file >= table.files.size()) {
      const AssetFile& asset = table.assets[file - table.files.size()];
      if (!passes_checksums([&] { source.stream_asset(asset, [](std::string_view) {}); }))
        damaged.insert(file);
    }
  }
  if (!to_read.empty())
    damaged.merge(find_damaged(source, to_read, {io.memory_budget, io.threads}));
  FoundFiles found;
  for (const uint32_t file : present) {
    if (damaged.contains(file)) {
      found.damaged.push_back(directory / files[file].name);
    } else {
      found.sound.push_back(file);
    }
  }
  return found;
}

}  // namespace torchcairn
