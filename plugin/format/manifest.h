// manifest.pb: a checksummed table of checksummed sections. See docs/internals/format.md.
#pragma once

#include <span>
#include <utility>

#include "format/records.h"
#include "storage/location.h"

namespace torchcairn {

constexpr uint32_t kFormatVersion = 1;

std::string encode_manifest(const Manifest& manifest);

// Whether a file starts as a manifest does.
bool has_manifest_magic(const Location& file);

// Reads and checks each section when it is first asked for. For one thread at a time. Every method
// may throw CorruptionError.
class ManifestReader {
 public:
  // Also throws FormatError and VersionError, and NotFoundError if there is surely no manifest.
  explicit ManifestReader(const Location& directory);

  static ManifestReader of_file(Location file);

  const Location& file() const { return location_; }
  const Summary& summary() const { return summary_; }
  const Graph& graph();
  const FileTable& table();
  // Each lies within its tensor and its file. Valid until the next call.
  std::span<const Piece> pieces(TensorId tensor);

  // All of it, with the carried pieces checked too.
  Manifest read_all();

  // Checks the sections that this version does not know, too.
  void verify_sections() const;
  // Reads the graph and the table, and then closes the file. Ask for nothing else after it.
  void close();

 private:
  struct Section {
    uint32_t kind;
    uint32_t first_tensor;
    uint64_t offset;
    uint64_t size;
    std::string hash;
  };

  ManifestReader(Location file, std::in_place_t);

  void read_start();
  void read_frame();
  std::string read(uint64_t offset, uint64_t size) const;
  std::string read(const Section& section) const;
  const Section& only_section(uint32_t kind) const;
  template <typename T>
  T parse(const Section& section) const;
  void check_piece(const Piece& piece, bool may_be_delta);
  [[noreturn]] void fail(std::string_view complaint) const;

  Location location_;
  std::unique_ptr<ReadableFile> file_;
  std::string start_;  // The first bytes, which are often all.
  std::vector<Section> sections_;
  std::vector<Section> piece_sections_;
  Summary summary_;
  std::optional<Graph> graph_;
  std::optional<FileTable> table_;
  const Section* loaded_section_ = nullptr;
  std::vector<Piece> loaded_pieces_;
};

// What a reader must know beyond format version 1. It refuses a checkpoint that has a bit which it
// does not know, so a save sets only those that it uses.
// The numbers are stored. The lowest bit has no meaning.
constexpr uint64_t kCompositeFeature = 2;
constexpr uint64_t kObjectFeature = 4;
constexpr uint64_t kLaterValuesFeature = 8;
constexpr uint64_t kExposedFileFeature = 16;
constexpr uint64_t kRankDifferenceFeature = 32;
constexpr uint64_t kRefusalFeature = 64;
constexpr uint64_t kMemoryOrderFeature = 128;
constexpr uint64_t kDeltaFeature = 256;
constexpr uint64_t kKnownFeatures = kDeltaFeature | kMemoryOrderFeature | kExposedFileFeature |
                                    kCompositeFeature | kObjectFeature | kLaterValuesFeature |
                                    kRankDifferenceFeature | kRefusalFeature;

uint64_t features_of(const Manifest& manifest);

}  // namespace torchcairn
