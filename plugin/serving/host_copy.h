#pragma once

#include "restore/native_source.h"

namespace torchcairn {

// Parts of one step's tensors in host memory, as they are stored. A delta can be applied and
// checked only to whole blocks of the trainer's own pieces, so for a shard it keeps all the blocks
// that the shard lies in. For one thread at a time.
class HostCopy {
 public:
  // Makes it hold what the requests are for, verified, and no more. It leaves their arrays alone.
  // If deltas lead here from what it has, it reads only those, and applies them in place.
  void fetch(Source& source, std::span<const ReadRequest> requests, const IoOptions& options);
  // Fills the requests' arrays from memory. Throws InvalidArgumentError for what was not fetched.
  void fill(std::span<const ReadRequest> requests, const IoOptions& options) const;
  // Throws UnsupportedError, naming the key, if a number would overflow `narrow`.
  void check_range(DType narrow) const;
  bool empty() const { return parts_.empty(); }

 private:
  // The bytes from `begin` to `end` of a box, in row-major order.
  struct Part {
    Box box;
    DType dtype = DType::kUInt8;
    uint64_t begin = 0;
    uint64_t end = 0;
    bool is_stored_so = false;  // The box is a piece.
    std::string key{};
    HostMemory memory{};

    // Where a region of the box begins and ends.
    std::pair<uint64_t, uint64_t> range_of(const Box& region) const;
    // Null unless it has that range of such a box.
    std::byte* find(const Box& other, DType type, uint64_t first, uint64_t last) const;
  };
  using Parts = std::map<TensorId, std::vector<Part>>;

  static Parts lay_out(Source& source, std::span<const ReadRequest> requests);
  // Gives the parts memory, and returns the tensors of which it has all that they need.
  std::set<TensorId> allocate(Parts& next) const;
  static void read(Source& source, const Parts& parts, const std::function<void()>& before_writing,
                   const IoOptions& options);

  Parts parts_;
  std::string save_id_;  // Empty unless it has a step of ours, intact.
  std::string identity_;
};

}  // namespace torchcairn
