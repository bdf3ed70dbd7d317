#include "adapters/lent_memory.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "adapters/device_runtime.h"
#include "base/parallel.h"
#include "base/process_local.h"

namespace torchcairn {
namespace {

// Memory on devices that its owner gave up while it was lent. An allocator ignores record_stream()
// for a pointer that is not its own, so any stream may still use such memory. Waiting for a whole
// device breaks a graph capture, so only the program's threads do that, outside of their captures.
class GivenUp {
 public:
  static void add(c10::DataPtr memory) {
    auto& self = process_local<GivenUp>();
    const std::scoped_lock lock(self.mutex_);
    self.blocks_.push_back(std::move(memory));
  }

  static void free_all() noexcept {
    auto& self = process_local<GivenUp>();
    const std::scoped_lock lock(self.mutex_);
    for (std::optional<c10::Device> idle; !self.blocks_.empty(); self.blocks_.pop_back()) {
      const c10::Device device = self.blocks_.back().device();
      if (device == idle) continue;
      try {
        if (is_captured(current_stream(device))) return;
        const DeviceScope scope(device);
        c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
        idle = device;
      } catch (const std::exception&) {
        self.blocks_.back().release_context();  // Freeing could abort on a device that has failed.
      }
    }
  }

 private:
  std::mutex mutex_;
  std::vector<c10::DataPtr> blocks_;
};

// The allocator's own pointer, for as long as several storages use it.
struct Loan {
  explicit Loan(c10::DataPtr memory) : memory(std::move(memory)) {}
  ~Loan() {
    if (memory && !memory.device().is_cpu()) GivenUp::add(std::move(memory));
  }
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  c10::DataPtr memory;
};

using LoanShare = std::shared_ptr<Loan>;

void drop_borrowers_share(void* share) { delete static_cast<LoanShare*>(share); }

void drop_owners_share(void* share) {
  delete static_cast<LoanShare*>(share);
  GivenUp::free_all();
}

c10::DataPtr share_of(const LoanShare& loan, c10::DeleterFnPtr drop) {
  return {loan->memory.get(), new LoanShare(loan), drop, loan->memory.device()};
}

// Null unless the memory is lent.
const LoanShare* share_in(const c10::DataPtr& memory) {
  return memory.cast_context<LoanShare>(drop_owners_share);
}

// False while others still have a share.
bool end_loan(c10::DataPtr& memory) {
  const LoanShare* share = share_in(memory);
  if (share == nullptr) return true;
  if (share->use_count() > 1) return false;
  memory = std::exchange((*share)->memory, {});
  return true;
}

struct Lender {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  CallerId caller;
};

struct Lenders {
  std::mutex mutex;
  std::vector<Lender> all;
};

}  // namespace

bool can_borrow(const c10::Storage& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  return memory.get() == memory.get_context() || share_in(memory) != nullptr;
}

c10::Storage borrow_memory(const c10::Storage& storage) {
  auto& lenders = process_local<Lenders>();
  const std::scoped_lock lock(lenders.mutex);
  c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (share_in(memory) == nullptr) {
    lenders.all.push_back({storage.getWeakStorageImpl(), current_caller()});
    // Moving leaves the address behind, so other threads can go on reading.
    memory = share_of(std::make_shared<Loan>(std::move(memory)), drop_owners_share);
  }
  return {c10::Storage::use_byte_size_t(), storage.nbytes(),
          share_of(*share_in(memory), drop_borrowers_share)};
}

void end_finished_loans() {
  GivenUp::free_all();
  auto& lenders = process_local<Lenders>();
  std::vector<Lender> all;
  {
    const std::scoped_lock lock(lenders.mutex);
    all.swap(lenders.all);
  }
  for (const Lender& lender : all) {
    // Outside the lock, since a storage that Python knows takes the GIL when it is held or dropped.
    const c10::intrusive_ptr<c10::StorageImpl> storage = lender.storage.lock();
    if (!storage) continue;
    const std::scoped_lock lock(lenders.mutex);
    if (lender.caller != current_caller() || !end_loan(storage->_mutable_data_ptr_no_checks()))
      lenders.all.push_back(lender);
  }
}

}  // namespace torchcairn
