// Registers the private ops, and the task class that they return.
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "base/parallel.h"
#include "base/process_local.h"
#include "base/text.h"
#include "checkpoint/background.h"
#include "manager/signals.h"
#include "shim/verb.h"
#include "shim/wire.h"
#include "torchcairn/errors.h"
#include "torchcairn/logging.h"

namespace torchcairn::shim {
namespace {

// Lines wait here for Python to fetch them. Calling into Python from a save's thread could
// deadlock, or swallow a KeyboardInterrupt.
struct LogQueue {
  std::mutex mutex;
  Value::List lines;
};

at::Tensor wire_tensor(const Value& value) {
  const std::string bytes = to_wire(value);
  const at::Tensor tensor = at::empty({std::ssize(bytes)}, at::dtype(at::kByte).device(at::kCPU));
  std::memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
  return tensor;
}

void queue_logs() {
  set_log_callback([](LogLevel level, const std::string& line) {
    auto& queue = process_local<LogQueue>();
    const std::scoped_lock lock(queue.mutex);
    queue.lines.push_back(Value::list({level == LogLevel::kWarning, line}));
  });
}

std::optional<at::Tensor> take_logs() {
  auto& queue = process_local<LogQueue>();
  const std::scoped_lock lock(queue.mutex);
  if (queue.lines.empty()) return std::nullopt;
  return wire_tensor(Value::list(std::exchange(queue.lines, {})));
}

// After Python has ended, and with it its exit handlers. glibc lets a handler call exit() again,
// and goes on with the handlers that are left.
void fail_exit_after_lost_saves() {
  const auto conclude = [](int status, void*) {
    const bool has_lost_save = finish_for_exit();
    auto& queue = process_local<LogQueue>();
    std::unique_lock lock(queue.mutex);
    for (const Value& line : std::exchange(queue.lines, {})) {
      if (line.as_list()[0].as_bool())
        std::fprintf(stderr, "torchcairn: %s\n", line.as_list()[1].as_string().c_str());
    }
    lock.unlock();
    if (has_lost_save && status == 0) std::exit(EXIT_FAILURE);  // NOLINT(*-mt-unsafe)
  };
  on_exit(conclude, nullptr);
}

void outlive(const std::vector<int64_t>& signals, int64_t watching_process) {
  outlive_signals({signals.begin(), signals.end()}, static_cast<int>(watching_process));
}

class VerbTask : public torch::CustomClassHolder {
 public:
  VerbTask(const Verb& verb, std::string_view arguments, std::vector<at::Tensor> tensors,
           const VerbTask* subject)
      : tensors_(std::move(tensors)) {
    Call call{
        from_wire(arguments), subject != nullptr ? subject->reply_->handle : std::any(), {}, {}};
    // Here and not on the task's thread, because this one knows the device's current stream.
    try {
      if (const Value* failure = call.arguments.find("failure")) {
        rethrow_typed(std::runtime_error(failure->as_string()));
        throw CheckpointError(failure->as_string());
      }
      if (const Value* state = call.arguments.find("state")) {
        call.described = std::make_shared<Described>(from_description(*state, tensors_));
      }
    } catch (const std::exception&) {
      call.failure = std::current_exception();
    }
    task_ = Task::start([run = verb.run, call = std::move(call), reply = reply_] {
      // A new thread starts on device 0, but "cuda" and NCCL must mean the caller's.
      c10::OptionalDeviceGuard guard;
      if (const Value* device = call.arguments.find("current_device"))
        guard.reset_device(c10::Device(device->as_string()));
      *reply = run(call);
    });
  }

  bool wait(double seconds) const { return task_->wait_for(seconds); }
  void cancel() const { task_->cancel(); }

  // The reply's value comes first. Call it once.
  std::vector<at::Tensor> take_result() const {
    task_->get();
    std::vector<at::Tensor> result = {wire_tensor(reply_->value)};
    reply_->value = Value::list({});
    for (const std::shared_ptr<Array>& array : std::exchange(reply_->arrays, {})) {
      result.push_back(array ? tensor_of(*array) : result[0]);
    }
    return result;
  }

  void release_tensors() { tensors_.clear(); }

 private:
  // Dropping the last C++ reference to a Python tensor takes the GIL, for which a background thread
  // would wait milliseconds each time. These outlast the task's own references.
  std::vector<at::Tensor> tensors_;
  std::shared_ptr<Reply> reply_ = std::make_shared<Reply>();
  std::shared_ptr<Task> task_;
};

using TaskPointer = c10::intrusive_ptr<VerbTask>;

void define(torch::Library& library, const Verb& verb) {
  const std::string schema = formatted(
      "{}(str arguments, Tensor[] tensors, __torch__.torch.classes.torchcairn._Task? subject) -> "
      "__torch__.torch.classes.torchcairn._Task",
      verb.name);
  library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE),
              [verb](std::string_view arguments, std::vector<at::Tensor> tensors,
                     const std::optional<TaskPointer>& subject) {
                return c10::make_intrusive<VerbTask>(verb, arguments, std::move(tensors),
                                                     subject ? subject->get() : nullptr);
              });
  // Their fallbacks would hand the op resolved copies, and a restore would fill those.
  for (const auto key :
       {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor}) {
    library.impl(verb.name, torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchcairn, library) {
  library.class_<VerbTask>("_Task")
      .def("wait", &VerbTask::wait)
      .def("cancel", &VerbTask::cancel)
      .def("take_result", &VerbTask::take_result)
      .def("release_tensors", &VerbTask::release_tensors);
  for (const auto& verbs : {checkpoint_verbs(), format_verbs(), manager_verbs()}) {
    for (const Verb& verb : verbs) define(library, verb);
  }
  const auto define_plain = [&](const char* schema, auto* function) {
    library.def(torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE), function);
  };
  define_plain("_queue_logs() -> ()", queue_logs);
  define_plain("_take_logs() -> Tensor?", take_logs);
  define_plain("_fail_exit_after_lost_saves() -> ()", fail_exit_after_lost_saves);
  define_plain("_outlive_signals(int[] signals, int watching_process) -> ()", outlive);
}

}  // namespace torchcairn::shim
