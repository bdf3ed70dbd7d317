#include "torchcairn/errors.h"

#include <array>

#include "base/text.h"

namespace torchcairn {
namespace {

// In the order of ErrorKind.
constexpr auto kClassNames = std::to_array<std::string_view>(
    {"CheckpointError", "NotFoundError", "CorruptionError", "FormatError", "VersionError",
     "MismatchError", "StorageError", "ConflictError", "ReplacedError", "AlreadyExistsError",
     "UnsupportedError", "InvalidArgumentError", "GroupError", "CancelledError",
     "DivergenceError"});

constexpr std::string_view kSeparator = ". ";

std::string prefix_of(ErrorKind kind) {
  return formatted("torchcairn.{}: ", kClassNames.at(static_cast<size_t>(kind)));
}

}  // namespace

// Messages quote names from checkpoints, which must neither drive a terminal nor cut what() short.
CheckpointError::CheckpointError(const std::string& cause, std::string_view advice, ErrorKind kind)
    : std::runtime_error(formatted("{}{}{}{}", prefix_of(kind), printable(cause, Newlines::kKeep),
                                   advice.empty() ? "" : kSeparator, printable(advice))),
      kind_(kind),
      advice_size_(printable(advice).size()) {}

std::string_view CheckpointError::class_name() const {
  return kClassNames.at(static_cast<size_t>(kind_));
}

std::string_view CheckpointError::cause() const {
  const std::string_view all = message();
  return advice_size_ == 0 ? all : all.substr(0, all.size() - advice_size_ - kSeparator.size());
}

std::string_view CheckpointError::advice() const {
  return message().substr(message().size() - advice_size_);
}

std::string_view CheckpointError::message() const {
  return std::string_view(what()).substr(prefix_of(kind_).size());
}

void throw_error(ErrorKind kind, const std::string& message, std::string_view advice) {
  switch (kind) {
    case ErrorKind::kNotFound:
      throw NotFoundError(message, advice);
    case ErrorKind::kCorruption:
      throw CorruptionError(message, advice);
    case ErrorKind::kFormat:
      throw FormatError(message, advice);
    case ErrorKind::kVersion:
      throw VersionError(message, advice);
    case ErrorKind::kMismatch:
      throw MismatchError(message, advice);
    case ErrorKind::kStorage:
      throw StorageError(message, advice);
    case ErrorKind::kConflict:
      throw ConflictError(message, advice);
    case ErrorKind::kReplaced:
      throw ReplacedError(message, advice);
    case ErrorKind::kAlreadyExists:
      throw AlreadyExistsError(message, advice);
    case ErrorKind::kUnsupported:
      throw UnsupportedError(message, advice);
    case ErrorKind::kInvalidArgument:
      throw InvalidArgumentError(message, advice);
    case ErrorKind::kGroup:
      throw GroupError(message, advice);
    case ErrorKind::kCancelled:
      throw CancelledError(message, advice);
    case ErrorKind::kDivergence:
      throw DivergenceError(message, advice);
    case ErrorKind::kOther:
      break;
  }
  throw CheckpointError(message, advice, kind);
}

void rethrow_typed(const std::exception& error) {
  const std::string_view text = error.what();
  size_t first = std::string_view::npos;
  auto found = ErrorKind::kOther;
  for (size_t i = 0; i < kClassNames.size(); ++i) {
    const auto kind = static_cast<ErrorKind>(i);
    if (const size_t at = text.find(prefix_of(kind)); at < first) {
      first = at;
      found = kind;
    }
  }
  if (first != std::string_view::npos) {
    throw_error(found, std::string(text.substr(first + prefix_of(found).size())));
  }
}

}  // namespace torchcairn
