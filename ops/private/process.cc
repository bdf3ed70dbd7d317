// What belongs to the process as a whole: its log, its devices, its peers, its exit and its
// signals.
#include <ATen/Context.h>

#include "base/language.h"
#include "base/log.h"
#include "base/process_local.h"
#include "group/operation.h"
#include "private/task.h"
#include "private/wire.h"
#include "public/library.h"
#include "save/background.h"
#include "torchcairn/logging.h"
#include "training/signals.h"

namespace torchcairn::ops {
namespace {

// Lines wait here for Python to fetch them. Calling into Python from a save's thread could
// deadlock, or swallow a KeyboardInterrupt.
class LogQueue {
 public:
  // Whether the line is a warning, and its text.
  using Line = std::pair<bool, std::string>;

  static void add(LogLevel level, const std::string& text) {
    auto& queue = process_local<LogQueue>();
    const std::scoped_lock lock(queue.mutex_);
    queue.lines_.emplace_back(level == LogLevel::kWarning, text);
  }

  static std::vector<Line> take() {
    auto& queue = process_local<LogQueue>();
    const std::scoped_lock lock(queue.mutex_);
    return std::exchange(queue.lines_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Line> lines_;
};

Maybe<at::Tensor> take_logs() {
  Value::List lines;
  for (const auto& [is_warning, text] : LogQueue::take())
    lines.push_back(Value::list({is_warning, text}));
  return lines.empty() ? std::nullopt : Maybe<at::Tensor>(to_wire(Value::list(std::move(lines))));
}

// Runs after Python has ended, which fetches no more lines.
void print_remaining_logs() {
  set_log_callback(nullptr);
  for (const auto& [is_warning, text] : LogQueue::take()) {
    if (is_warning) log_warning(text);
  }
}

void queue_logs() {
  [[maybe_unused]] static const int registered = std::atexit(print_remaining_logs);
  set_log_callback(LogQueue::add);
}

// Asking any other for its generator would initialise it, and it has drawn nothing.
bool is_in_use(const std::string& name) {
  const c10::Device device(name);
  return at::globalContext()
      .getAcceleratorHooksInterface(device.type())
      .hasPrimaryContext(device.index());
}

// Rank 0's text, for every rank of the group.
Pointer<CallTask> text_of_first(const GroupName& group, const std::string& text, double timeout) {
  return task([=] {
    return GroupOperation(group_named(group), "sharing of a result", timeout)
        .from_first(Round::kLast, [&] { return Value(text); })
        .as_string();
  });
}

struct Process : torch::CustomClassHolder {};

}  // namespace

void define_process(torch::Library& library) {
  library.class_<Process>("_Process")
      .def_static("speak_python", speak_python)
      .def_static("queue_logs", queue_logs)
      .def_static("is_in_use", is_in_use)
      .def_static("from_first", text_of_first)
      .def_static("take_logs", take_logs)
      .def_static("finish_saves", [] { return task(finish_for_exit); })
      .def_static("log_lost_save", [](const std::string& failure) { log_lost_save(failure); })
      .def_static("forbid_successful_exit",
                  [](int64_t code) { forbid_successful_exit(static_cast<int>(code)); })
      .def_static("outlive_signals", [](const Ints& signals, int64_t watching_process) {
        outlive_signals({signals.begin(), signals.end()}, static_cast<int>(watching_process));
      });
}

}  // namespace torchcairn::ops
