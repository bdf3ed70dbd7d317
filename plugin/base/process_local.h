#pragma once

#include <pthread.h>

namespace torchcairn {

// The process's one T. A forked child, such as a DataLoader worker, gets a new one: the parent's
// may hold locks and refer to threads that do not exist in the child. None is ever destroyed, so
// threads that outlive main() can still use it.
template <typename T>
T& process_local() {
  static T* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new T(); });
    return new T();
  }();
  return *instance;
}

}  // namespace torchcairn
