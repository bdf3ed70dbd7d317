// A step that is read through its delta, with the steps that this rests on.
#pragma once

#include <set>

#include "engine/decoded_files.h"
#include "format/manifest.h"

namespace torchcairn {

// What a reader has of an earlier step.
struct HeldStep {
  std::string identity;
  std::set<TensorId> tensors;
  std::function<void(const PieceBytes&)> read;  // For those, from any thread.
};

// For one thread at a time, apart from files().
class Chain {
 public:
  // Goes back to the last whole step, or with `held` to that one, through anchors too. Throws
  // CorruptionError, naming a base that is not there. `step` and `open_files` must outlive it.
  Chain(const Location& directory, ManifestReader& step, HeldFiles& open_files,
        std::optional<HeldStep> held = {});
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;

  bool can_read(TensorId tensor) const { return !held_ || held_->tensors.contains(tensor); }
  std::span<const Piece> pieces(TensorId tensor) const { return links_[0].pieces[tensor]; }
  PieceFiles& files() { return links_[0].decoded.value(); }

  // Opens the files that hold these tensors in each of the steps.
  void check_files(std::span<const ReadRequest* const> requests, size_t threads);
  // Opens all files, as far as they can be kept open.
  void hold();

 private:
  struct Link {
    Location directory;
    std::vector<DataFile> files{};
    std::vector<std::vector<Piece>> pieces{};  // By tensor, and then by box.
    std::optional<DecodedFiles> decoded{};
  };

  void add_link(const Location& directory, Manifest manifest);
  const Piece& base_piece(size_t link, const Piece& piece) const;
  void read_base(size_t link, std::span<const PieceBytes> wanted);

  const Graph& graph_;
  KeyIndex keys_;
  HeldFiles& open_files_;
  std::optional<HeldStep> held_;
  std::deque<Link> links_;  // The step itself, its base, and so on.
};

// The base of the step in `directory`. Throws CorruptionError if it is not there as it was.
std::pair<Location, ManifestReader> open_base(const Location& directory, const DeltaSummary& delta);

}  // namespace torchcairn
