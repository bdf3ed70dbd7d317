#include "restore/chain.h"

#include <filesystem>

#include "base/parallel.h"
#include "base/text.h"
#include "format/deltas.h"
#include "layout/box_index.h"
#include "storage/privacy.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A link to a step may lie anywhere.
Location run_of(const Location& step) {
  std::error_code failure;
  if (!has_permissions(step) || !std::filesystem::is_symlink(step.path(), failure))
    return step.directory();
  return Location::resolve(std::filesystem::canonical(step.path(), failure)).directory();
}

[[noreturn]] void refuse_base(const Location& step, const Location& base, std::string_view fault) {
  throw CorruptionError(formatted(
      "{} is stored as its difference from {}, which {}. Bring that back, or use another step",
      step.quoted(), base.quoted(), fault));
}

}  // namespace

std::pair<Location, ManifestReader> open_base(const Location& directory,
                                              const DeltaSummary& delta) {
  Location base = run_of(directory) / delta.base_name;
  try {
    ManifestReader manifest(base);
    if (manifest.summary().identity() != delta.base_id)
      refuse_base(directory, base, "has been replaced");
    if (!manifest.summary().trimmed.empty()) refuse_base(directory, base, "has been trimmed");
    return {std::move(base), std::move(manifest)};
  } catch (const NotFoundError&) {
    refuse_base(directory, base, "is missing");
  }
}

Chain::Chain(const Location& directory, ManifestReader& step, HeldFiles& open_files,
             std::optional<HeldStep> held)
    : graph_(step.graph()), keys_(graph_), open_files_(open_files), held_(std::move(held)) {
  add_link(directory, step.read_all());
  uint64_t delta_bytes = 0;
  for (Summary summary = step.summary(); held_ || summary.needs_base();) {
    const DeltaSummary delta = summary.delta.value_or(DeltaSummary());
    if (held_ && delta.base_id == held_->identity) return;
    delta_bytes += delta.delta_bytes;
    if (held_ && (delta.base_name.empty() || delta_bytes > delta.whole_bytes))
      throw CorruptionError(directory.quoted() +
                            " does not follow closely on the step that is held");
    if (links_.size() > kMaxChainLength)
      throw CorruptionError(
          formatted("{} rests on more than {} steps", directory.quoted(), kMaxChainLength));
    auto [base, manifest] = open_base(links_.back().directory, delta);
    summary = manifest.summary();
    add_link(base, manifest.read_all());
  }
}

void Chain::add_link(const Location& directory, Manifest manifest) {
  const size_t number = links_.size();
  Link& link =
      links_.emplace_back(directory, std::move(manifest.table.files), std::move(manifest.pieces));
  link.pieces.resize(graph_.tensors.size());
  for (TensorId tensor = 0; tensor < link.pieces.size(); ++tensor) {
    std::vector<Piece>& pieces = link.pieces[tensor];
    if (!pieces.empty() &&
        manifest.graph.tensors[tensor].stored_dtype != graph_.tensors[tensor].stored_dtype)
      pieces.clear();
    std::ranges::sort(pieces, {}, &Piece::box);
  }
  for (Piece& carried : held_ ? std::span(manifest.table.carried) : std::span<Piece>()) {
    if (carried.tensor >= link.pieces.size()) continue;
    for (Piece& whole :
         std::ranges::equal_range(link.pieces[carried.tensor], carried.box, {}, &Piece::box))
      whole = carried;
  }
  link.decoded.emplace(link.directory, link.files, link.pieces, graph_, open_files_,
                       std::bind_front(&Chain::read_base, this, number), /*is_base=*/number > 0);
}

const Piece& Chain::base_piece(size_t link, const Piece& piece) const {
  const Link& base = links_.at(link + 1);
  const auto found =
      std::ranges::equal_range(base.pieces[piece.tensor], piece.box, {}, &Piece::box);
  if (found.empty())
    refuse_base(links_[link].directory, base.directory,
                "has another " + key_text(keys_.key_of(piece.tensor)));
  return found[0];
}

void Chain::read_base(size_t link, std::span<const PieceBytes> wanted) {
  if (held_ && link + 1 == links_.size()) {
    std::ranges::for_each(wanted, std::cref(held_->read));
    return;
  }
  std::vector<PieceBytes> of_base(wanted.begin(), wanted.end());
  for (PieceBytes& bytes : of_base) bytes.piece = &base_piece(link, *bytes.piece);
  links_[link + 1].decoded.value().read(of_base, keys_);
}

void Chain::check_files(std::span<const ReadRequest* const> requests, size_t threads) {
  std::set<std::pair<size_t, uint32_t>> needed;
  for (const ReadRequest* request : requests) {
    const BoxIndex blocks = BoxIndex::of(request->blocks);
    for (const Piece& own : pieces(request->tensor)) {
      const Piece* piece = blocks.meeting(own.box).empty() ? nullptr : &own;
      for (size_t link = 0; piece != nullptr; ++link) {
        needed.emplace(link, piece->file);
        const bool goes_on = links_[link].files[piece->file].is_delta() && link + 1 < links_.size();
        piece = goes_on ? &base_piece(link, *piece) : nullptr;
      }
    }
  }
  const std::vector files(needed.begin(), needed.end());
  parallel_for(files.size(), threads, [&](size_t i, size_t) {
    links_[files[i].first].decoded.value().open(files[i].second);
  });
}

void Chain::hold() {
  for (const Link& link : links_) open_files_.hold(link.directory, link.files);
}

}  // namespace torchcairn
