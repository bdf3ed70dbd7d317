#pragma once

#include <cstdint>

namespace torchcairn {

// Catches SIGTERM for as long as any of these exists; the last one puts the old handler back. In a
// forked child the signal does what it did before.
class TerminationWatch {
 public:
  TerminationWatch();
  ~TerminationWatch();
  TerminationWatch(const TerminationWatch&) = delete;
  TerminationWatch& operator=(const TerminationWatch&) = delete;

  // Whether the signal has come since this was made.
  bool fired() const;

 private:
  uint32_t signals_before_;
};

}  // namespace torchcairn
