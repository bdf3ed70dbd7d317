// What the formats share whose tensors are read from plain ranges of files.
#pragma once

#include "engine/held_files.h"
#include "interop/foreign_source.h"
#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn {

// A source whose tensors lie in files as row-major pieces.
class FileSource : public ForeignSource, private PieceFiles {
 public:
  using ForeignSource::path;

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override;

 protected:
  explicit FileSource(const Location& location)
      : ForeignSource(location.path()), traits_(location.fs().traits()) {}

  // Returns the file's number. Throws CorruptionError if it is missing.
  uint32_t add_file(const Location& file);
  uint64_t size_of(uint32_t file) const { return files_[file].size; }

  // The pieces must lie within the tensor and within their files.
  TensorId add_tensor(DType dtype, Shape shape, std::vector<Piece> pieces);
  const std::vector<Piece>& pieces_of(TensorId tensor) const { return pieces_[tensor]; }
  void set_pieces(TensorId tensor, std::vector<Piece> pieces) {
    pieces_[tensor] = std::move(pieces);
  }

  FileSystemTraits traits() const override { return traits_; }
  std::string path(uint32_t file) const override { return files_[file].location.path(); }
  uint32_t chunk_size(uint32_t /*file*/) const override { return 0; }
  std::shared_ptr<const OpenFile> open(uint32_t file) override;

 private:
  struct File {
    Location location;
    uint64_t size = 0;
  };

  FileSystemTraits traits_;
  std::vector<File> files_;
  HeldFiles held_;
  std::vector<std::vector<Piece>> pieces_;
};

// All of a file that describes a checkpoint. Throws CorruptionError if it is absurdly large.
std::string read_description(const Location& file);

// Puts the file's name in front of a CorruptionError from `work`.
auto naming_damage(const Location& file, const auto& work) {
  try {
    return work();
  } catch (const CorruptionError& error) {
    throw CorruptionError((file.quoted() + " is damaged: ").append(error.message()));
  }
}

// "-00002-of-00016".
std::string shard_suffix(size_t number, size_t count);

// Whether the shape is valid and its bytes can be counted.
bool is_storable(const Shape& shape, size_t element_size);

}  // namespace torchcairn
