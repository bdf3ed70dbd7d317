#include "adapters/lent_memory.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "adapters/device_runtime.h"
#include "base/parallel.h"
#include "base/process_local.h"

namespace torchcairn {
namespace {

// The allocator's own pointer, for as long as several storages use it.
struct Loan {
  explicit Loan(c10::DataPtr memory) : memory(std::move(memory)) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  // An allocator ignores record_stream() for a pointer that is not its own. So it cannot know which
  // streams still use memory that the program has given up, and all must be waited for.
  ~Loan() {
    if (!memory || memory.device().is_cpu()) return;
    try {
      const DeviceScope scope(memory.device());
      c10::impl::VirtualGuardImpl(memory.device().type())
          .synchronizeDevice(memory.device().index());
    } catch (const std::exception&) {
      memory.release_context();
    }
  }

  c10::DataPtr memory;
};

using LoanShare = std::shared_ptr<Loan>;

void drop_share(void* share) { delete static_cast<LoanShare*>(share); }

c10::DataPtr share_of(const LoanShare& loan) {
  return {loan->memory.get(), new LoanShare(loan), drop_share, loan->memory.device()};
}

// Null unless the memory is lent.
const LoanShare* share_in(const c10::DataPtr& memory) {
  return memory.cast_context<LoanShare>(drop_share);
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
    memory = share_of(std::make_shared<Loan>(std::move(memory)));
  }
  return {c10::Storage::use_byte_size_t(), storage.nbytes(), share_of(*share_in(memory))};
}

void end_finished_loans() {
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
