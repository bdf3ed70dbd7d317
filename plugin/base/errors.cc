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

std::string prefix_of(ErrorKind kind) {
  return formatted("torchcairn.{}: ", kClassNames.at(static_cast<size_t>(kind)));
}

}  // namespace

// Messages quote names from checkpoints, which must neither drive a terminal nor cut what() short.
CheckpointError::CheckpointError(const std::string& message, ErrorKind kind)
    : std::runtime_error(prefix_of(kind) + printable(message, Newlines::kKeep)), kind_(kind) {}

std::string_view CheckpointError::message() const {
  return std::string_view(what()).substr(prefix_of(kind_).size());
}

void throw_error(ErrorKind kind, const std::string& message) {
  switch (kind) {
    case ErrorKind::kNotFound:
      throw NotFoundError(message);
    case ErrorKind::kCorruption:
      throw CorruptionError(message);
    case ErrorKind::kFormat:
      throw FormatError(message);
    case ErrorKind::kVersion:
      throw VersionError(message);
    case ErrorKind::kMismatch:
      throw MismatchError(message);
    case ErrorKind::kStorage:
      throw StorageError(message);
    case ErrorKind::kConflict:
      throw ConflictError(message);
    case ErrorKind::kReplaced:
      throw ReplacedError(message);
    case ErrorKind::kAlreadyExists:
      throw AlreadyExistsError(message);
    case ErrorKind::kUnsupported:
      throw UnsupportedError(message);
    case ErrorKind::kInvalidArgument:
      throw InvalidArgumentError(message);
    case ErrorKind::kGroup:
      throw GroupError(message);
    case ErrorKind::kCancelled:
      throw CancelledError(message);
    case ErrorKind::kDivergence:
      throw DivergenceError(message);
    case ErrorKind::kOther:
      break;
  }
  throw CheckpointError(message);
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
