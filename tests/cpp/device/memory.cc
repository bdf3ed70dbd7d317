// The device's memory and pinned memory. Both allocators cache as CUDA's do.
#include <sys/mman.h>

#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "simulated.h"

namespace simulated {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 36U;
constexpr int kRubbish = 0x5a;

std::byte* reserve(int protection) {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, kAddressSpace, protection, kFlags, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "the simulated device has no address space");
  return static_cast<std::byte*>(start);
}

// Gives out blocks of a range. A freed one goes to the next request of its size and pool.
class Blocks {
 public:
  using Pool = std::pair<c10::DeviceIndex, c10::StreamId>;
  struct Block {
    Pool pool;
    size_t size = 0;
    std::vector<c10::Stream> other_streams{};
  };

  explicit Blocks(int protection) : start_(reserve(protection)) {}

  bool contains(const void* address) const { return offset_of(address) < kAddressSpace; }
  size_t offset_of(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start_);
  }

  // Says whether the block is new.
  std::pair<void*, bool> take(const Block& wanted) {
    const std::scoped_lock lock(mutex_);
    std::vector<void*>& alike = free_[{wanted.pool, wanted.size}];
    if (!alike.empty()) {
      void* address = alike.back();
      alike.pop_back();
      return {address, false};
    }
    void* address = start_ + std::exchange(used_, used_ + wanted.size);
    blocks_[address] = wanted;
    return {address, true};
  }

  void give_back(void* address, const std::function<void(const Block&)>& spoil) {
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_.at(address);
    spoil(block);
    block.other_streams.clear();
    free_[{block.pool, block.size}].push_back(address);
  }

  void add_stream(void* address, const c10::Stream& stream) {
    const std::scoped_lock lock(mutex_);
    blocks_.at(address).other_streams.push_back(stream);
  }

 private:
  std::byte* start_;
  size_t used_ = 0;
  std::mutex mutex_;
  std::map<void*, Block> blocks_;
  std::map<std::pair<Pool, size_t>, std::vector<void*>> free_;
};

Blocks& device_blocks() {
  static auto* blocks = new Blocks(PROT_NONE);
  return *blocks;
}

Blocks& pinned_blocks() {
  static auto* blocks = new Blocks(PROT_READ | PROT_WRITE);
  return *blocks;
}

std::string use_of(c10::DeviceIndex device) { return "blocks on " + std::to_string(device); }

// A block belongs to the stream that was current, and is reused in that stream's order alone.
struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    const c10::Stream stream = current_stream(current_device());
    if (size > 0 && number("full") != 0) {
      add("refused blocks");
      C10_THROW_ERROR(OutOfMemoryError, "the simulated device is out of memory");
    }
    size = (size / 512 + 1) * 512;
    const auto [address, is_new] =
        device_blocks().take({{stream.device_index(), stream.id()}, size});
    if (is_new && !is_captured(stream.id())) make_unsafe_call();
    add(use_of(stream.device_index()));
    raise_to("peak device bytes", add("device bytes", static_cast<int64_t>(size)));
    return {address, address, release, stream.device()};
  }

  static void release(void* address) {
    device_blocks().give_back(address, [&](const Blocks::Block& block) {
      add("device bytes", -static_cast<int64_t>(block.size));
      const c10::Stream own(c10::Stream::UNSAFE, {kType, block.pool.first}, block.pool.second);
      for (const c10::Stream& user : block.other_streams) make_wait(own, user);
      enqueue(own,
              [address, size = block.size] { std::memset(real_address(address), kRubbish, size); });
    });
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*size*/) const override {
    TORCH_CHECK(false, "the simulated device has no lazy clones");
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    size = std::bit_ceil(std::max<size_t>(size, 64));
    const auto [address, is_new] = pinned_blocks().take({{}, size});
    add("pinned requests", static_cast<int64_t>(size));
    if (is_new) {
      make_unsafe_call();
      add("pinned bytes", static_cast<int64_t>(size));
      add("bytes made under the lock", static_cast<int64_t>(size));
    }
    return {address, address, release, c10::kCPU};
  }

  static void release(void* address) {
    call_driver_or_abort();
    pinned_blocks().give_back(
        address, [&](const Blocks::Block& block) { std::memset(address, kRubbish, block.size); });
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

}  // namespace

void* real_address(const void* address) {
  static std::byte* const real = reserve(PROT_READ | PROT_WRITE);
  return real + device_blocks().offset_of(address);
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator();
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator();
  return allocator;
}

void record_stream(const c10::DataPtr& memory, const c10::Stream& stream) {
  if (memory.get_deleter() == DeviceAllocator::release)
    device_blocks().add_stream(memory.get(), stream);
}

bool is_pinned(const void* address) {
  return pinned_blocks().contains(address) || registered_from(address) > 0;
}

bool has_allocated(c10::DeviceIndex device) { return number(use_of(device)) > 0; }

}  // namespace simulated
