#include "storage/local_copy.h"

#include <filesystem>
#include <fstream>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr uint64_t kCopyBlockSize = 64 * kKiB;
constexpr size_t kBlocksPerRequest = 64;

}  // namespace

LocalCopy::LocalCopy(const Location& remote)
    : remote_(remote),
      file_(remote.open()),
      is_here_((file_->size() + kCopyBlockSize - 1) / kCopyBlockSize) {
  write_file(Location::resolve(path_), "");
  std::error_code error;
  std::filesystem::resize_file(path_, file_->size(), error);
  if (error) throw StorageError(formatted("cannot make {}: {}", quote(path_), error.message()));
}

void LocalCopy::fetch(uint64_t offset, uint64_t size) {
  if (offset >= file_->size()) return;
  const size_t end =
      (offset + std::min(size, file_->size() - offset) + kCopyBlockSize - 1) / kCopyBlockSize;
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<size_t, size_t>> runs;
  for (size_t block = offset / kCopyBlockSize; block < end; ++block) {
    if (is_here_[block]) continue;
    if (runs.empty() || runs.back().second != block ||
        block - runs.back().first == kBlocksPerRequest)
      runs.emplace_back(block, block);
    ++runs.back().second;
  }
  parallel_for(runs.size(), remote_.requests_at_once(),
               [&](size_t i, size_t) { copy_blocks(runs[i].first, runs[i].second); });
  for (size_t block = offset / kCopyBlockSize; block < end; ++block) is_here_[block] = true;
}

void LocalCopy::copy_blocks(size_t first, size_t end) const {
  const uint64_t offset = first * kCopyBlockSize;
  const uint64_t size = std::min(end * kCopyBlockSize, file_->size()) - offset;
  const std::string bytes = read_range(*file_, offset, size);
  if (bytes.size() != size)
    throw ReplacedError(remote_.quoted() + " changed while it was being read");
  std::fstream local(path_, std::ios::in | std::ios::out | std::ios::binary);
  if (!local.seekp(static_cast<std::streamoff>(offset))
           .write(bytes.data(), std::ssize(bytes))
           .flush()) {
    throw StorageError(formatted("cannot keep a part of {} in {}. Point TMPDIR at a disk with room",
                                 remote_.quoted(), quote(path_)));
  }
}

}  // namespace torchcairn
