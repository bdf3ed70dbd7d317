// A program may free or move a storage's memory while a snapshot still reads it, as offloading and
// share_memory() do. So for that time the storage and the snapshot own the memory together.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace torchcairn {

// A loan changes the owner in a storage's DataPtr, on any thread. So only this file may ask for it.

// Lazy clones have one address until one of them is written.
bool is_copy_on_write(const c10::Storage& storage);
// Keeps an allocator from reusing the memory before `stream` has done what is queued on it.
void reserve_for(c10::Stream stream, const c10::Storage& storage);

// Only if it came straight from an allocator. PyTorch knows shared, mapped, pinned and lazily
// cloned memory by its owner, so that must stay.
bool can_borrow(const c10::Storage& storage);

// A storage of the same memory, which keeps that alive and no object of the program's.
c10::Storage borrow_memory(const c10::Storage& storage);
// Gives each storage whose borrowers have gone its memory for itself again. It does so only for
// what the current caller has lent, since another thread could be freeing its own just now.
void end_finished_loans();

}  // namespace torchcairn
