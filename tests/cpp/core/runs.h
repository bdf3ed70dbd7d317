// Helpers for tests of the manager.
#pragma once

#include <cstdlib>
#include <mutex>

#include "base/text.h"
#include "core/host_state.h"
#include "training/manager_core.h"

namespace torchcairn::test {

// Saves numbered_state(number), by default that of the step. Says whether it was due.
inline bool save_step(torchcairn::ManagerCore& run, int32_t step, const Metrics& metrics = {},
                      std::optional<int32_t> number = {}) {
  const auto state = numbered_state(number.value_or(step));
  const bool due = run.step_is_due(step, false);
  if (due) run.save(state->saving(), metrics, {});
  return due;
}

// The number of the state that was restored, or kNothing.
inline int32_t restore_number(torchcairn::ManagerCore& run, std::optional<int64_t> step = {}) {
  HostState state;
  const Elements& a = state.add("a", Shape{3, 2}, 0);
  state.add("b", Shape{5}, 0);
  if (!run.restore(step, state.restoring(), {})) return kNothing;
  EXPECT_TRUE(state == *numbered_state(a[0]));
  return a[0];
}

// As `cp -r` does, with the manifest last.
inline void copy_checkpoint(const std::string& from, const std::string& to) {
  const Location source = Location::resolve(from);
  const Location target = Location::resolve(to);
  make_directories(target);
  std::vector<FileInfo> files = source.list();
  std::ranges::sort(files, {}, &FileInfo::name);
  for (const FileInfo& file : files)
    write_file(target / file.name, read_range(*(source / file.name).open(), 0, file.size));
}

// From the environment.
inline int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(*-mt-unsafe): nothing sets any.
  return parse_int(text == nullptr ? "" : text).value_or(otherwise);
}

// Collects the warnings for as long as it lives.
class Warnings {
 public:
  Warnings() {
    set_log_callback([this](LogLevel level, const std::string& line) {
      const std::scoped_lock lock(mutex_);
      if (level == LogLevel::kWarning) lines.push_back(line);
    });
  }
  ~Warnings() { set_log_callback(nullptr); }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;

  std::vector<std::string> lines;

 private:
  std::mutex mutex_;
};

}  // namespace torchcairn::test
