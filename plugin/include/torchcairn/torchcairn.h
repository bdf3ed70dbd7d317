// The C++ API. docs/guides/cpp.md is its manual.
//
// These functions may be called from any thread, but nothing else may change a state while it is
// being saved, or use it while it is being restored. They are local to the process unless their
// options name a group. A failure is one of the errors in errors.h. Those that read take a
// manager's directory for its latest step.
#pragma once

#include "torchcairn/conversion.h"
#include "torchcairn/distributed.h"
#include "torchcairn/errors.h"
#include "torchcairn/file_system.h"
#include "torchcairn/follower.h"
#include "torchcairn/info.h"
#include "torchcairn/logging.h"
#include "torchcairn/manager.h"
#include "torchcairn/options.h"
#include "torchcairn/reader.h"
#include "torchcairn/state.h"
#include "torchcairn/status.h"
#include "torchcairn/traits.h"
#include "torchcairn/transport.h"

namespace torchcairn {

class BackgroundSave;

// Replaces any checkpoint at `path` atomically, and returns when the new one is durable. After a
// failure the old one is whole.
TORCHCAIRN_API void save(const std::string& path, const State& state, SaveOptions options = {});

class TORCHCAIRN_API SaveHandle;

// Copies the state and saves the copy in the background, after any earlier save has ended.
TORCHCAIRN_API SaveHandle save_async(const std::string& path, const State& state,
                                     SaveOptions options = {});

// A save in the background. Thread-safe. Dropping it does not stop the save: a normal exit waits
// for it, and the next save throws its failure if wait() has not.
class TORCHCAIRN_API SaveHandle {
 public:
  // A handle with nothing to wait for.
  SaveHandle() = default;

  // Returns when the checkpoint is durable, or throws why it is not.
  void wait() const;
  // Whether wait() would return or throw at once.
  bool done() const;
  // With `overlap`, returns when parameters and optimizer state may change.
  void wait_for_snapshot() const;

 private:
  friend SaveHandle save_async(const std::string& path, const State& state, SaveOptions options);

  std::shared_ptr<BackgroundSave> save_;
};

// Returns when no overlapped save of this process is copying any more.
TORCHCAIRN_API void wait_for_snapshots();

// optimizer.step(), guarded for saves with `overlap`.
template <typename Optimizer, typename... Closure>
auto step(Optimizer& optimizer, Closure&&... closure) {
  wait_for_snapshots();
  return optimizer.step(std::forward<Closure>(closure)...);
}

// The path of a run's checkpoint. `step` is "latest", "best" or a number. Throws NotFoundError.
TORCHCAIRN_API std::string find_step(const std::string& run, const std::string& step);

// Restores in place, verifying every byte that it reads. A mismatch is found before anything has
// changed. An error after that says that the state is partly written: see `atomic`.
TORCHCAIRN_API Status restore(const std::string& path, const State& state,
                              RestoreOptions options = {});

// The same from what load() or load_inference() has returned, which it copies. It reads no file.
TORCHCAIRN_API Status restore_from(const State& loaded, const State& state,
                                   RestoreOptions options = {});

// The saved nest as new tensors and values, with each module as a flat dict.
TORCHCAIRN_API State load(const std::string& path, const LoadOptions& options = {});

// The weights for inference, or those under the one key in `select`, as a flat dict.
TORCHCAIRN_API State load_inference(const std::string& path, const LoadOptions& options = {});

// The verified contents of a side file.
TORCHCAIRN_API std::string load_asset(const std::string& path, const std::string& name);

// Reads no weights.
TORCHCAIRN_API CheckpointInfo inspect(const std::string& path);

// Reads and checks every byte. Throws CorruptionError.
TORCHCAIRN_API void verify(const std::string& path, const IoOptions& options = {});

struct WarmStart : RunProgress {
  Status status;
};

// Restores another run's inference weights, or those under the one key in `select`, into `model`.
// What does not fit is skipped and logged. It throws MismatchError if most saved weights find no
// place.
TORCHCAIRN_API WarmStart warm_start(const std::string& path, const State& model,
                                    RestoreOptions options = {});

}  // namespace torchcairn
