#include "adapters/lent_memory.h"

#include <c10/core/impl/COW.h>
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

// It writes neither address nor device, which other threads may be reading.
void swap_owners(c10::DataPtr& one, c10::DataPtr& other) {
  auto&& owner = one.move_context();
  other.move_context().swap(owner);
}

void begin_loan(c10::DataPtr& memory) {
  const auto loan = std::make_shared<Loan>(c10::DataPtr(memory.get(), memory.device()));
  c10::DataPtr share = share_of(loan, drop_owners_share);
  swap_owners(memory, share);
  loan->memory = std::move(share);
}

// False while others still have a share.
bool end_loan(c10::DataPtr& memory) {
  const LoanShare* share = share_in(memory);
  if (share == nullptr) return true;
  if (share->use_count() > 1) return false;
  c10::DataPtr lent = std::exchange((*share)->memory, {});
  swap_owners(memory, lent);
  return true;
}

struct Lender {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  CallerId caller;
};

struct Lenders {
  std::mutex mutex;  // Also for the owner of any storage's memory.
  std::vector<Lender> all;
};

}  // namespace

bool is_copy_on_write(const c10::Storage& storage) {
  const std::scoped_lock lock(process_local<Lenders>().mutex);
  return c10::impl::cow::is_cow_data_ptr(storage.data_ptr());
}

void reserve_for(c10::Stream stream, const c10::Storage& storage) {
  const std::scoped_lock lock(process_local<Lenders>().mutex);
  const c10::DataPtr& memory = storage.data_ptr();
  if (memory.get() != memory.get_context()) return;  // No allocator of PyTorch's will reuse it.
  c10::impl::VirtualGuardImpl(memory.device().type()).recordDataPtrOnStream(memory, stream);
}

bool can_borrow(const c10::Storage& storage) {
  const std::scoped_lock lock(process_local<Lenders>().mutex);
  const c10::DataPtr& memory = storage.data_ptr();
  return memory.get() == memory.get_context() || share_in(memory) != nullptr;
}

c10::Storage borrow_memory(const c10::Storage& storage) {
  auto& lenders = process_local<Lenders>();
  const std::scoped_lock lock(lenders.mutex);
  c10::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (share_in(memory) == nullptr) {
    lenders.all.push_back({storage.getWeakStorageImpl(), current_caller()});
    begin_loan(memory);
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
