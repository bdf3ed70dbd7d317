#include "interop/runs/other_files.h"

#include <cmath>

#include "base/parallel.h"
#include "base/text.h"
#include "format/exposure.h"
#include "format/hash.h"
#include "storage/hidden_names.h"
#include "storage/privacy.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

bool file_starts_with(const Location& file, const Location& start) {
  const std::unique_ptr<ReadableFile> whole = file.open();
  uint64_t offset = 0;
  bool is_same = true;
  stream_file(*start.open(), [&](std::string_view part) {
    throw_if_cancelled();
    is_same = is_same && read_range(*whole, offset, part.size()) == part;
    offset += part.size();
  });
  return is_same;
}

bool is_edited(const Location& exposed, const AssetFile& asset) {
  return exposed.stat() && hash_of(read_range(*exposed.open(), 0, UINT64_MAX)) != asset.hash;
}

}  // namespace

// An object store's times count whole seconds, and are those of the uploads.
FileCopyState state_of_copy(const Location& original, const FileInfo& info, const Location& copy) {
  const std::optional<FileInfo> found = copy.stat();
  if (!found) return FileCopyState::kAbsent;
  const double lead = found->modified - info.modified;
  const bool is_up_to_date = has_permissions(copy) ? std::abs(lead) < 1e-5 : lead > 1;
  if (found->size == info.size && is_up_to_date) return FileCopyState::kSame;
  if (found->size <= info.size && file_starts_with(original, copy))
    return found->size == info.size ? FileCopyState::kSame : FileCopyState::kShorter;
  return lead > 1e-5 ? FileCopyState::kNewer : FileCopyState::kOlder;
}

void replace_with_copy(const Location& original, const Location& copy) {
  const std::optional<FileInfo> info = original.stat();
  if (!info) return;
  const Location directory = copy.directory();
  make_directories(directory);
  const bool is_direct = directory.is_on_object_store();
  const Location draft =
      is_direct ? copy : directory / formatted("{}{}", kProbePrefix, random_hex(8));
  try {
    copy_file(original, limited_to(draft, audience_of(original)));
  } catch (const CheckpointError& error) {
    if (!is_direct) directory.fs().remove(draft.path());
    if (error.kind() == ErrorKind::kNotFound) return;
    throw;
  }
  if (is_direct) return;
  set_modified(draft, info->modified);
  directory.fs().rename(draft.path(), copy.path());
  directory.fs().sync_directory(directory.path());
}

void carry_edits(const Location& original, const Location& copy, const FileTable& table) {
  for (const AssetFile& asset : table.assets) {
    if (!table.exposes_assets || asset.size > kLargestCopiedAsset) continue;
    const Location from = original / asset.name;
    const Location to = copy / asset.name;
    if (is_edited(from, asset) &&
        (!is_edited(to, asset) ||
         state_of_copy(from, from.stat().value(), to) == FileCopyState::kOlder))
      replace_with_copy(from, to);
  }
}

}  // namespace torchcairn
