// What the formats share whose tensors are read from plain ranges of files.
#pragma once

#include "base/text.h"
#include "interop/file_set.h"
#include "interop/foreign_source.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// A source whose tensors lie in files as row-major pieces.
class FileSource : public ForeignSource {
 public:
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override;

 protected:
  explicit FileSource(const Location& location)
      : ForeignSource(location.path()), files_(location.fs().traits()) {}

  // The pieces must lie within the tensor and within their files.
  TensorId add_tensor(DType dtype, Shape shape, std::vector<Piece> pieces);
  const std::vector<Piece>& pieces_of(TensorId tensor) const { return pieces_[tensor]; }

  FileSet files_;

 private:
  std::vector<std::vector<Piece>> pieces_;
};

// Puts the file's name in front of a CorruptionError from `work`.
auto naming_damage(const Location& file, const auto& work) {
  try {
    return work();
  } catch (const CorruptionError& error) {
    throw CorruptionError((file.quoted() + " is damaged: ").append(error.message()));
  }
}

// The same for any error, which keeps its kind.
auto naming_failure(const std::string& path, const auto& work) {
  try {
    return work();
  } catch (const CheckpointError& error) {
    throw_error(error.kind(), formatted("cannot read {}: {}", quote(path), error.message()));
  }
}

// "-00002-of-00016".
std::string shard_suffix(size_t number, size_t count);

// Whether the shape is valid and its bytes can be counted.
bool is_storable(const Shape& shape, size_t element_size);

}  // namespace torchcairn
