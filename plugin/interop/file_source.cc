#include "interop/file_source.h"

#include "base/limits.h"
#include "base/text.h"
#include "layout/box.h"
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

Source::Reading FileSource::prepare(std::span<const ReadRequest> requests,
                                    const IoOptions& options) {
  PieceFiles& files = *this;
  const auto reader = std::make_shared<PieceReader>(files, options);
  for (const ReadRequest& request : requests)
    reader->add(request, graph_.tensors[request.tensor].stored_dtype, pieces_[request.tensor]);
  reader->check_files();
  return [reader] { reader->run(); };
}

uint32_t FileSource::add_file(const Location& file) {
  const auto number = static_cast<uint32_t>(files_.size());
  files_.push_back({file, held_.get(number, [&] { return open_present(file); })->file->size()});
  return number;
}

TensorId FileSource::add_tensor(DType dtype, Shape shape, std::vector<Piece> pieces) {
  pieces_.push_back(std::move(pieces));
  return graph_.add_tensor({dtype, dtype, std::move(shape)});
}

std::shared_ptr<const OpenFile> FileSource::open(uint32_t file) {
  const File& known = files_[file];
  HeldFiles::File opened = held_.get(file, [&] { return open_present(known.location); });
  if (opened->file->size() != known.size)
    throw ReplacedError(known.location.quoted() + " changed while it was being read");
  return opened;
}

std::string read_description(const Location& file) {
  const std::shared_ptr<const OpenFile> opened = open_present(file);
  if (opened->file->size() > kMaxSectionBytes)
    throw CorruptionError(
        formatted("{} is larger than {}", file.quoted(), size_text(kMaxSectionBytes)));
  return read_range(*opened->file, 0, kMaxSectionBytes);
}

std::string shard_suffix(size_t number, size_t count) {
  return formatted("-{:05}-of-{:05}", number, count);
}

bool is_storable(const Shape& shape, size_t element_size) {
  return is_valid_shape(shape) && volume(shape) <= INT64_MAX / static_cast<int64_t>(element_size);
}

}  // namespace torchcairn
