#pragma once

#include "torchcairn/options.h"
#include "torchcairn/transport.h"

namespace torchcairn {

enum class MetricMode : uint8_t { kMin, kMax };

// What a save has cost, once it has committed. The times are this rank's, and the bytes all ranks'.
struct SaveCost {
  int64_t step = 0;
  double stall_seconds = 0;    // For which training stood still.
  double durable_seconds = 0;  // From its beginning to the commit.
  uint64_t bytes_written = 0;
  uint64_t bytes_shared = 0;  // With an earlier step, by `reuse`.
  bool is_recovery = false;   // Of a recovery checkpoint, which comes after `step`.
};

struct ManagerOptions {
  // A step stays if any of these wants it, and the latest always does. With none set, all stay.
  std::optional<int64_t> keep_last{};
  std::optional<int64_t> keep_period{};  // Multiples of it.
  std::optional<int64_t> keep_best{};    // By `metric`.
  // Each that is left out is what the run has ranked by so far. A new run needs `mode`, unless the
  // metric's name says loss, error or perplexity.
  std::string metric{};
  std::optional<MetricMode> mode{};

  // A save is due if either says so. With neither set, nor `overhead`, every save is.
  std::optional<int64_t> every_steps{};
  std::optional<double> every_seconds{};  // Since the last save.
  bool save_on_sigterm = false;

  // If the directory holds a run: resume it (the default), refuse it (false), or overwrite it.
  std::optional<bool> resume{};
  bool overwrite = false;
  bool read_only = false;

  bool background = true;
  bool reuse = false;   // A step takes over the files of unchanged tensors from the one before.
  bool deltas = false;  // A step is stored as its difference from the one before, where that pays.
  SaveOptions save{};   // For every step. Its group, timeout and I/O options serve restores too.

  // Signals that work as SIGTERM does with save_on_sigterm, such as the SIGUSR1 of a Slurm job.
  std::vector<int> save_on_signals{};

  // With this, every step goes to each node's own memory or disk, and only some to the run's main
  // directory. Ranks that see the same directory count as one node.
  std::optional<std::string> node_directory{};
  std::optional<int64_t> copies{};  // On how many nodes each file is. By default two.
  // The first step at or past each multiple also goes to the main directory. By default all do,
  // or with `overhead` as many as it keeps up with.
  std::optional<int64_t> persist_every{};
  // Carries the copies. Without one they pass through the group's store, which is slow.
  std::shared_ptr<Transport> transport{};

  // Lets a manager that has no directory, and finds none in the environment, save nothing.
  bool optional = false;

  // Saves are also due as often as they can be while training stands still for at most this share
  // of the time, such as 0.01. Such a save never waits for another.
  std::optional<double> overhead{};
  // Hears of each commit, in the next save(), wait() or close(), and on that thread.
  std::function<void(const SaveCost&)> on_commit{};
};

// What a warm start found in the other run's checkpoint, beside the weights.
struct RunProgress {
  std::optional<int64_t> epoch;  // The last finished epoch or step.
  std::optional<double> learning_rate;
  std::optional<double> best_metric;
};

}  // namespace torchcairn
