#pragma once

#include <condition_variable>

#include "graph/choice.h"
#include "private/classes.h"

namespace torchcairn::ops {

// `select`, `exclude` and `rename`. Where one is a Python function, a task cannot call it: it
// leaves a question here, which the thread that waits for the task answers.
class KeyArguments : public torch::CustomClassHolder {
 public:
  // `functions` names those of the three that are functions.
  KeyArguments(KeyChoice prefixes, Strings functions)
      : prefixes_(std::move(prefixes)), functions_(std::move(functions)) {}

  static KeyChoice choice_of(const Pointer<KeyArguments>& self);

  // [the function's name, keys] in the wire format, once for each question.
  Maybe<at::Tensor> take_question();
  // A list in the wire format, with a flag or a new key for each key.
  void answer(const std::string& answers);

 private:
  // Throws CancelledError if the task is cancelled first.
  Value::List ask(const std::string& function, const Strings& keys);

  KeyChoice prefixes_;
  Strings functions_;
  std::mutex mutex_;
  std::condition_variable answered_;
  Maybe<Value> question_;
  Maybe<Value> answers_;
};

}  // namespace torchcairn::ops
