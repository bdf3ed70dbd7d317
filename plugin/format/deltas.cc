#include "format/deltas.h"

#include <algorithm>
#include <ranges>

namespace torchcairn {
namespace {

bool is_compared(const DataFile& file) { return file.exposed_as.empty() && !file.is_delta(); }

// The files go with their pieces.
void drop_files(Manifest& manifest, bool (*goes)(const DataFile&)) {
  std::vector<DataFile>& files = manifest.table.files;
  std::vector<uint32_t> numbers;
  uint32_t kept = 0;
  for (const DataFile& file : files) numbers.push_back(goes(file) ? kNoId : kept++);
  for (std::vector<Piece>& pieces : manifest.pieces) {
    for (Piece& piece : pieces) piece.file = numbers.at(piece.file);
    std::erase_if(pieces, [](const Piece& it) { return it.file == kNoId; });
  }
  std::erase_if(files, goes);
}

}  // namespace

bool carries_all(const Manifest& anchor) {
  return std::ssize(anchor.table.carried) ==
         std::ranges::count_if(anchor.pieces | std::views::join, [&](const Piece& it) {
           return is_compared(anchor.table.files.at(it.file));
         });
}

void keep_only_deltas(Manifest& anchor) {
  for (Piece& piece : std::exchange(anchor.table.carried, {}))
    anchor.pieces.at(piece.tensor).push_back(std::move(piece));
  drop_files(anchor, is_compared);
}

void drop_deltas(Manifest& anchor) {
  anchor.table.carried.clear();
  anchor.summary.delta.reset();
  drop_files(anchor, [](const DataFile& file) { return file.is_delta(); });
}

}  // namespace torchcairn
