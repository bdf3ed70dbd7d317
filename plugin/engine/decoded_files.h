// A step's data files for a PieceReader, with each delta file as the bytes that it stands for.
#pragma once

#include <list>

#include "engine/held_files.h"
#include "graph/keys.h"

namespace torchcairn {

// Some of a piece's bytes, from `offset` in it on, and where they go.
struct PieceBytes {
  const Piece* piece = nullptr;
  uint64_t offset = 0;
  MutableBytes out{};
};

// A piece's chunks are the blocks, so a reader checks what the decoding has given. Thread-safe.
class DecodedFiles final : public PieceFiles {
 public:
  // Fills in what the pieces held in the base.
  using ReadBase = std::function<void(std::span<const PieceBytes>)>;

  // `pieces` are by tensor. All the arguments must outlive it.
  DecodedFiles(const Location& directory, const std::vector<DataFile>& files,
               const std::vector<std::vector<Piece>>& pieces, const Graph& graph, HeldFiles& held,
               ReadBase read_base, bool is_base);

  FileSystemTraits traits() const override;
  std::string path(uint32_t file) const override { return (directory_ / files_[file].name).path(); }
  uint32_t chunk_size(uint32_t file) const override;
  std::shared_ptr<const OpenFile> open(uint32_t file) override;

  // For its own pieces, verified, on this thread.
  void read(std::span<const PieceBytes> wanted, const KeyIndex& keys);

 private:
  class File;

  // The last few of what has been read, by a file and a place in it.
  class Recent {
   public:
    using Key = std::pair<uint32_t, uint64_t>;
    // Whoever holds the entry's lock may fill it.
    struct Entry {
      std::mutex mutex;
      std::string bytes;
    };
    std::shared_ptr<Entry> at(Key key);

   private:
    std::mutex mutex_;
    std::list<std::pair<Key, std::shared_ptr<Entry>>> entries_;
  };

  uint64_t size_of(const Piece& piece) const;

  const Location& directory_;
  const std::vector<DataFile>& files_;
  const Graph& graph_;
  HeldFiles& held_;
  ReadBase read_base_;
  bool is_base_;  // Of the step that is being read, so its reads never overlap.
  std::vector<std::vector<const Piece*>> pieces_;  // Of each delta file, by their offsets.
  std::mutex mutex_;
  std::map<uint32_t, std::shared_ptr<const OpenFile>> opened_;
  Recent pages_;  // Of payloads, which are too small to ask an object store for one by one.
  Recent edges_;  // Decoded blocks in which a read has ended. The next may begin there.
};

}  // namespace torchcairn
