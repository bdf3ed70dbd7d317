#include "storage/direct_reading.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "base/limits.h"
#include "base/pages.h"
#include "base/process_local.h"
#include "base/text.h"

namespace torchcairn {
namespace {

constexpr size_t kRequests = 8;
constexpr size_t kRequestSize = ReadableFile::kMemoryPastCache / kRequests;

uint64_t start_of_page(uint64_t offset) { return offset - offset % getpagesize(); }

// On a network, a second reader of the same bytes would pay for them again.
bool is_on_local_disk(int descriptor) {
  constexpr auto kLocal =
      std::to_array<uint64_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, F2FS_SUPER_MAGIC});
  struct statfs status{};
  return fstatfs(descriptor, &status) == 0 && std::ranges::count(kLocal, status.f_type) > 0;
}

// Judged by a few pages. Linux says that all are cached of a file that is somebody else's.
bool is_mostly_cached(int descriptor, uint64_t offset, uint64_t size) {
  constexpr uint64_t kSamples = 4;
  auto* const pages = static_cast<std::byte*>(
      mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, static_cast<off_t>(offset)));
  if (pages == MAP_FAILED) return true;
  uint64_t cached = 0;
  for (uint64_t i = 0; i < kSamples; ++i) {
    unsigned char flags = 1;
    mincore(pages + start_of_page(size / (2 * kSamples) * (2 * i + 1)), 1, &flags);
    cached += flags & 1U;
  }
  munmap(pages, size);
  return 2 * cached > kSamples;
}

// The kernel's queues for asynchronous I/O are used again, since ending one takes milliseconds.
// Unlike io_uring's, containers allow them.
class KernelQueues {
 public:
  // Zero if there is none to be had.
  aio_context_t take() {
    const std::scoped_lock lock(mutex_);
    aio_context_t queue = 0;
    if (spares_.empty()) return syscall(SYS_io_setup, kRequests, &queue) == 0 ? queue : 0;
    queue = spares_.back();
    spares_.pop_back();
    return queue;
  }
  void give_back(aio_context_t queue) {
    const std::scoped_lock lock(mutex_);
    spares_.push_back(queue);
  }

 private:
  std::mutex mutex_;
  std::vector<aio_context_t> spares_;
};

// The nth block of kRequestSize bytes from `begin` on goes to slot n % kRequests.
class DirectFile final : public ReadableFile {
 public:
  DirectFile(const ReadableFile& file, int descriptor, uint64_t begin, uint64_t end)
      : file_(file),
        begin_(begin),
        end_(end),
        descriptor_(open(formatted("/proc/self/fd/{}", descriptor).c_str(),
                         O_RDONLY | O_DIRECT | O_CLOEXEC)),
        queue_(process_local<KernelQueues>().take()),
        slots_(allocate_pages(kMemoryPastCache)) {}
  ~DirectFile() override {
    while (under_way_ > 0) collect();
    if (queue_ != 0) process_local<KernelQueues>().give_back(queue_);
    if (descriptor_ >= 0) close(descriptor_);
  }
  DirectFile(const DirectFile&) = delete;
  DirectFile& operator=(const DirectFile&) = delete;

  uint64_t size() const override { return file_.size(); }

  uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
    uint64_t position = offset;
    for (MutableBytes part : parts) {
      while (!part.empty()) {
        const Bytes ready = bytes_from(position);
        if (ready.empty()) return file_.read(offset, parts);
        const size_t count = std::min(part.size(), ready.size());
        std::memcpy(part.data(), ready.data(), count);
        part = part.subspan(count);
        position += count;
      }
    }
    return position - offset;
  }

 private:
  static constexpr int64_t kUnderWay = std::numeric_limits<int64_t>::min();

  // Empty for what has failed, or has been passed already.
  Bytes bytes_from(uint64_t position) const {
    const uint64_t block = (position - begin_) / kRequestSize;
    if (position < begin_ || position >= end_ || block + kRequests < next_block_) return {};
    for (; next_block_ < block + kRequests; ++next_block_) request(next_block_);
    const size_t slot = block % kRequests;
    while (results_.at(slot) == kUnderWay) collect();
    const auto skipped = static_cast<int64_t>((position - begin_) % kRequestSize);
    if (results_[slot] <= skipped) return {};
    return {slots_.get() + slot * kRequestSize + skipped,
            static_cast<size_t>(results_[slot] - skipped)};
  }

  void request(uint64_t block) const {
    const size_t slot = block % kRequests;
    while (results_.at(slot) == kUnderWay) collect();
    results_[slot] = 0;
    const uint64_t offset = begin_ + block * kRequestSize;
    if (offset >= end_) return;
    iocb one{};
    one.aio_data = slot;
    one.aio_lio_opcode = IOCB_CMD_PREAD;
    one.aio_fildes = descriptor_;
    one.aio_buf = reinterpret_cast<uintptr_t>(slots_.get() + slot * kRequestSize);
    one.aio_nbytes = std::min(kRequestSize, start_of_page(end_ - offset + getpagesize() - 1));
    one.aio_offset = static_cast<int64_t>(offset);
    const std::array list = {&one};
    if (syscall(SYS_io_submit, queue_, 1, list.data()) != 1) return;
    results_[slot] = kUnderWay;
    ++under_way_;
  }

  // Waits for at least one, unless a signal interrupts that.
  void collect() const {
    std::array<io_event, kRequests> events{};
    const int64_t count = syscall(SYS_io_getevents, queue_, 1, kRequests, events.data(), nullptr);
    for (int64_t i = 0; i < count; ++i, --under_way_)
      results_.at(events.at(i).data) = events.at(i).res;
  }

  const ReadableFile& file_;
  uint64_t begin_;
  uint64_t end_;
  int descriptor_;  // Without this or the next, each request fails.
  aio_context_t queue_;
  HostMemory slots_;
  mutable std::array<int64_t, kRequests> results_{};  // Bytes, or an error below zero.
  mutable uint64_t next_block_ = 0;
  mutable size_t under_way_ = 0;
};

}  // namespace

std::unique_ptr<ReadableFile> read_directly(const ReadableFile& file, int descriptor,
                                            uint64_t offset, uint64_t size) {
  const uint64_t begin = start_of_page(offset);
  if (size < 4 * kRequestSize || !is_on_local_disk(descriptor) ||
      is_mostly_cached(descriptor, begin, size))
    return nullptr;
  return std::make_unique<DirectFile>(file, descriptor, begin, offset + size);
}

}  // namespace torchcairn
