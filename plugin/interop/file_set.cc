#include "interop/file_set.h"

#include "base/limits.h"
#include "base/text.h"
#include "storage/lfs_pointer.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::shared_ptr<const OpenFile> open_present(const Location& location) {
  try {
    const auto opened = std::make_shared<OpenFile>(OpenFile{location.open(), {}});
    refuse_lfs_pointer(location, *opened->file);
    return opened;
  } catch (const NotFoundError&) {
    throw CorruptionError(location.quoted() + " is missing");
  }
}

}  // namespace

uint32_t FileSet::add(const Location& file) { return add_as(file, file.path()); }

uint32_t FileSet::add_scratch(uint32_t original, const std::function<void(WritableFile&)>& fill) {
  std::unique_lock lock(mutex_);
  if (!scratch_) scratch_.emplace();
  const Location file = Location::resolve(*scratch_ / std::to_string(scratch_count_++));
  lock.unlock();
  // The file is left unfinished, since nothing in it has to be durable.
  fill(*file.fs().write(file.path(), WriteMode::kCreate));
  return add_as(file, path(original));
}

std::shared_ptr<const OpenFile> FileSet::open(uint32_t file) {
  const File& known = at(file);
  HeldFiles::File opened =
      held_.get(known.location.path(), [&] { return open_present(known.location); });
  if (opened->file->size() != known.size)
    throw ReplacedError(known.location.quoted() + " changed while it was being read");
  return opened;
}

uint32_t FileSet::add_as(const Location& file, std::string name) {
  std::unique_lock lock(mutex_);
  const auto number = static_cast<uint32_t>(files_.size());
  File& added = files_.emplace_back(file, std::move(name));
  lock.unlock();
  added.size = held_.get(file.path(), [&] { return open_present(file); })->file->size();
  return number;
}

const FileSet::File& FileSet::at(uint32_t file) const {
  const std::scoped_lock lock(mutex_);
  return files_[file];
}

std::string read_description(const Location& file) {
  const std::shared_ptr<const OpenFile> opened = open_present(file);
  if (opened->file->size() > kMaxSectionBytes)
    throw CorruptionError(
        formatted("{} is larger than {}", file.quoted(), size_text(kMaxSectionBytes)));
  return read_range(*opened->file, 0, kMaxSectionBytes);
}

}  // namespace torchcairn
