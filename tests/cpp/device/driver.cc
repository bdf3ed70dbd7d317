// What the driver forbids during a capture, after a failure and after a fork, and the functions of
// its runtime, which are named as CUDA's are.
#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "simulated.h"

namespace simulated {
namespace {

constexpr int kRelaxedCapture = 2;
constexpr size_t kPageSize = 4096;

thread_local int capture_mode = 0;
const int kFirstProcess = getpid();

struct Registered {
  std::mutex mutex;
  std::map<const std::byte*, size_t, std::greater<>> sizes;
};

Registered& registered() {
  static auto* ranges = new Registered();
  return *ranges;
}

}  // namespace

bool is_captured(c10::StreamId stream) { return number("captured stream") == stream + 1; }

void make_unsafe_call() {
  if (number("captured stream") != 0 && capture_mode != kRelaxedCapture) add("broken captures");
}

void check_driver() {
  TORCH_CHECK(getpid() == kFirstProcess, "initialization error");
  TORCH_CHECK(number("failed") == 0, "device-side assert triggered");
}

void call_driver_or_abort() noexcept {
  if (number("failed") != 0) std::terminate();
}

size_t registered_from(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const std::scoped_lock lock(registered().mutex);
  const auto range = registered().sizes.lower_bound(byte);
  if (range == registered().sizes.end()) return 0;
  return range->second - std::min<size_t>(range->second, byte - range->first);
}

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage)
#pragma GCC visibility push(default)
extern "C" {

int simThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int simStreamIsCapturing(void* stream, int* status) {
  *status = is_captured(reinterpret_cast<c10::StreamId>(stream)) ? 1 : 0;
  return 0;
}

int simHostRegister(void* start, size_t size, unsigned /*flags*/) {
  if (number("cannot register") != 0) return 1;
  make_unsafe_call();
  std::vector<unsigned char> resident(size / kPageSize);
  mincore(start, resident.size() * kPageSize, resident.data());
  add("bytes made under the lock", std::ranges::count(resident, 0) * int64_t{kPageSize});
  add("pinned bytes", static_cast<int64_t>(size));
  const std::scoped_lock lock(registered().mutex);
  registered().sizes[static_cast<std::byte*>(start)] = size;
  return 0;
}

int simHostUnregister(void* start) {
  const std::scoped_lock lock(registered().mutex);
  return registered().sizes.erase(static_cast<std::byte*>(start)) == 1 ? 0 : 1;
}

int simGetLastError() { return 0; }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace simulated
