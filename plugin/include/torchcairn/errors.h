// Every failure is an exception derived from CheckpointError. The Python package has the same
// classes under the same names.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "torchcairn/export.h"

namespace torchcairn {

enum class ErrorKind : uint8_t {
  kOther,
  kNotFound,
  kCorruption,
  kFormat,
  kVersion,
  kMismatch,
  kStorage,
  kConflict,
  kReplaced,
  kAlreadyExists,
  kUnsupported,
  kInvalidArgument,
  kGroup,
  kCancelled,
  kDivergence,
};

class TORCHCAIRN_API CheckpointError : public std::runtime_error {
 public:
  explicit CheckpointError(const std::string& message, ErrorKind kind = ErrorKind::kOther)
      : CheckpointError(message, "", kind) {}
  // The message is "<cause>. <advice>".
  CheckpointError(const std::string& cause, std::string_view advice, ErrorKind kind);

  ErrorKind kind() const { return kind_; }
  // Such as "NotFoundError".
  std::string_view class_name() const;

  // what() reads "torchcairn.NotFoundError: <message>". Text is all that survives the dispatcher
  // and the TorchScript interpreter, so the kind travels in it.
  std::string_view message() const;
  // The two parts of the message. Where no advice was given apart, all of it is the cause.
  std::string_view cause() const;
  std::string_view advice() const;

 private:
  ErrorKind kind_;
  size_t advice_size_;
};

template <ErrorKind kKind, typename Base = CheckpointError>
class TORCHCAIRN_API ErrorOfKind : public Base {
 public:
  explicit ErrorOfKind(const std::string& message, ErrorKind kind = kKind) : Base(message, kind) {}
  ErrorOfKind(const std::string& cause, std::string_view advice, ErrorKind kind = kKind)
      : Base(cause, advice, kind) {}
};

// There is no such checkpoint, step, key or asset.
using NotFoundError = ErrorOfKind<ErrorKind::kNotFound>;
// Stored bytes are damaged or missing.
using CorruptionError = ErrorOfKind<ErrorKind::kCorruption>;
// The file is something else, or is damaged past recognition.
using FormatError = ErrorOfKind<ErrorKind::kFormat, CorruptionError>;
// The checkpoint needs a newer torchcairn.
using VersionError = ErrorOfKind<ErrorKind::kVersion>;
// The saved and the live state do not fit, or the ranks' states do not fit each other.
using MismatchError = ErrorOfKind<ErrorKind::kMismatch>;
// The file system refused or failed.
using StorageError = ErrorOfKind<ErrorKind::kStorage>;
// Another writer committed to the same path first. Its checkpoint is whole.
using ConflictError = ErrorOfKind<ErrorKind::kConflict>;
// The checkpoint was replaced or deleted while it was being read.
using ReplacedError = ErrorOfKind<ErrorKind::kReplaced>;
// The path holds something that torchcairn will not overwrite.
using AlreadyExistsError = ErrorOfKind<ErrorKind::kAlreadyExists>;
// The state holds something that cannot be saved or restored.
using UnsupportedError = ErrorOfKind<ErrorKind::kUnsupported>;
// An argument or option makes no sense.
using InvalidArgumentError = ErrorOfKind<ErrorKind::kInvalidArgument>;
// A rank died, never arrived or was doing something else.
using GroupError = ErrorOfKind<ErrorKind::kGroup>;
// The operation was interrupted.
using CancelledError = ErrorOfKind<ErrorKind::kCancelled>;
// The step to resume from has NaN or infinity in a parameter that was finite before.
using DivergenceError = ErrorOfKind<ErrorKind::kDivergence>;

// Throws the class that stands for `kind`.
[[noreturn]] TORCHCAIRN_API void throw_error(ErrorKind kind, const std::string& message,
                                             std::string_view advice = "");

// For code that catches what a TorchScript model threw: if `error` carries one of torchcairn's
// errors in its text, throws that with its own class. Otherwise returns.
TORCHCAIRN_API void rethrow_typed(const std::exception& error);

}  // namespace torchcairn
