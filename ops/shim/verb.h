// The private ops all have one shape: plain arguments, tensors and an earlier op's handle go in,
// and a task comes out. The work runs on the task's thread, so Python stays free to log and to
// notice Ctrl-C. The package's _native.py is the other half.
#pragma once

#include <any>

#include "shim/description.h"

namespace torchcairn::shim {

struct Call {
  Value arguments;
  std::any subject;
  // The "state" argument, and what describing it threw, in Python or here.
  std::shared_ptr<Described> described;
  std::exception_ptr failure;

  const Value& operator[](std::string_view name) const { return arguments[name]; }
  // Throws `failure`, if there is one.
  Described& state() const;

  template <typename T>
  T& subject_as() const {
    return *std::any_cast<std::shared_ptr<T>>(subject);
  }
};

struct Reply {
  Value value{};
  std::vector<std::shared_ptr<Array>> arrays{};
  std::any handle{};  // A shared_ptr that is no trouble to destroy while holding the GIL.
};

struct Verb {
  const char* name;
  Reply (*run)(const Call&);
};

std::vector<Verb> checkpoint_verbs();
std::vector<Verb> format_verbs();
std::vector<Verb> manager_verbs();

// Both open the "path" argument, unless the subject is a source that Python has opened for it. The
// second takes a manager's directory for its latest step.
SourceOpener opener(const Call& call);
SourceOpener latest_opener(const Call& call);

// The reply to any verb that restores. Its handle serves the verbs about the status.
Reply restored_reply(const Call& call, Restored restored, const RestoreRequest& request);

}  // namespace torchcairn::shim
