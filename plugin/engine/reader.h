// Stored pieces to live arrays.
#pragma once

#include <deque>
#include <mutex>

#include "engine/scratch.h"
#include "format/records.h"
#include "layout/sharding.h"

namespace torchcairn {

// Blocks of one saved tensor, and the array that they go to. The key and the array must outlive
// the read.
struct ReadRequest {
  TensorId tensor = kNoId;
  std::string_view key{};
  Array* array = nullptr;  // Null reads and checks the bytes, and drops them.
  std::vector<Block> blocks{};
};

struct OpenFile {
  std::unique_ptr<ReadableFile> file;
  std::string hashes;  // Of its chunks.
};

// The files that pieces count in. Thread-safe.
class PieceFiles {
 public:
  virtual ~PieceFiles() = default;

  virtual FileSystemTraits traits() const = 0;
  virtual std::string path(uint32_t file) const = 0;
  // Zero for a format without chunk hashes.
  virtual uint32_t chunk_size(uint32_t file) const = 0;
  // Throws CorruptionError if the file is missing or visibly damaged.
  virtual std::shared_ptr<const OpenFile> open(uint32_t file) = 0;
};

// Plans reads, then carries them out: in large requests, straight into the targets where their
// memory allows, and checking each chunk while it is in the cache. Failures are CorruptionErrors
// that name the file and the key.
class PieceReader {
 public:
  PieceReader(PieceFiles& files, IoOptions options);

  // `pieces` are all of the tensor's, and lie within it and within their files.
  void add(const ReadRequest& request, DType stored_dtype, std::span<const Piece> pieces);
  // Some of a piece's bytes, from `offset` in it on. They go to `out`, which has one axis of bytes.
  void add_bytes(const Piece& piece, std::string_view key, DType stored_dtype, uint64_t offset,
                 Array& out);
  // The piece's bytes are checked, and go nowhere.
  void add_to_verify(const Piece& piece, std::string_view key, DType stored_dtype);

  // Opens each file that is needed. No target has changed yet. Call it before run().
  void check_files();
  void run();

 private:
  // A stretch of a piece, widened to whole chunks.
  struct Unit {
    uint32_t file;
    uint64_t begin;
    uint64_t end;
    uint64_t first_chunk;
    uint64_t lead;  // Bytes before `slab`.
    DType dtype;
    Box target;  // In the array.
    // Only if the target is less than all that is stored here: that, and where the target starts.
    Shape slab_shape;
    Shape start_in_slab;
    Array* array;
    std::string_view key;
  };
  // What is wanted of a piece that makes several units. It is cut only once its file has been seen
  // to be that large.
  struct LargeRead {
    ReadRequest request;  // With one block.
    DType dtype = DType::kUInt8;
    Piece piece;
    Box wanted;
  };
  struct Worker;

  void add_piece(const ReadRequest& request, const Block& block, DType dtype, const Piece& piece,
                 const Box& wanted);
  void cut_into_units(const ReadRequest& request, const Block& block, DType dtype,
                      const Piece& piece, const Box& wanted);
  std::shared_ptr<const OpenFile> open_for(uint32_t file, std::string_view key);
  void read_batch(std::span<const Unit> units, const ReadableFile& file, std::string_view hashes,
                  Worker& worker) const;
  bool is_read_once(uint64_t total) const;
  [[noreturn]] void fail(const Unit& unit, std::string_view complaint) const;

  PieceFiles& files_;
  IoOptions options_;
  FileSystemTraits traits_;
  Workload workload_;
  std::vector<Unit> units_;
  std::vector<LargeRead> large_reads_;
  // Of what is wanted: bytes that go nowhere, and those of tensors that are wanted whole.
  uint64_t bytes_to_verify_ = 0;
  uint64_t bytes_of_wholes_ = 0;
};

}  // namespace torchcairn
