// One rank's pieces as its last save had them, so that the next can be stored as a difference.
//
// They are the snapshot too: a save copies its pieces over these, and notes on the way what that
// has changed. So it needs no second copy.
#pragma once

#include <deque>
#include <map>

#include "engine/file_encoding.h"

namespace torchcairn {

// What a rank has to write of a step that rests on the last. It lasts until the next begin().
struct Delta {
  DeltaSummary summary{};  // With no base_id if the last save had other pieces, or has failed.
  std::vector<EncodedPiece> pieces{};
  std::optional<NonFinite> non_finite{};
};

// For one save at a time, which calls the methods in this order.
class Baseline {
 public:
  void begin();

  // A snapshot may take any of the pieces. take() is for `threads` workers at once, and returns the
  // place of the copy.
  void make_room(std::span<const TensorSlice* const> pieces, size_t threads);
  std::byte* take(const TensorSlice& piece, size_t worker);

  // Takes the rest of all the save's pieces, and has each use its copy.
  Delta compare(std::vector<TensorSlice>& pieces, size_t threads);

  // With the id of the save once that has committed, or empty to have the next one stored whole.
  void set_saved_as(std::string save_id) { saved_as_ = std::move(save_id); }

 private:
  struct Block {
    size_t changed = 0;  // Elements, at the last take().
    // Unless too many have changed: which, and what they were.
    std::vector<uint64_t> mask;
    std::vector<std::byte> olds;
    std::string patch;
    std::string hash;  // Empty if this and the next are out of date.
    NonFinite non_finite;
  };

  struct Copy {
    std::string key;
    std::shared_ptr<std::byte> memory;  // Shares its pages with other allocations.
    std::optional<HostArray> array;
    std::vector<Block> blocks;
    uint64_t taken_in = 0;  // The number of a save.
  };

  struct Workspace {
    Scratch block;
    Scratch mask;
    Scratch olds;
  };

  Copy& copy_of(const TensorSlice& piece) {
    return copies_.find({piece.tensor, piece.box})->second;
  }
  void encode(const std::vector<TensorSlice>& pieces, size_t threads);

  std::map<std::pair<TensorId, Box>, Copy> copies_;
  std::deque<Workspace> workspaces_;
  uint64_t save_number_ = 0;
  std::string saved_as_;
  std::string base_id_;
};

}  // namespace torchcairn
