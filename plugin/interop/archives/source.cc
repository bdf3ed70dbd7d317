#include <algorithm>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "interop/archives/archives.h"
#include "interop/archives/numpy.h"
#include "interop/archives/readers.h"
#include "interop/archives/saved.h"
#include "interop/file_source.h"
#include "interop/foreign_keys.h"
#include "layout/box.h"
#include "layout/box_index.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using archives::Tile;

// The parts of `request` that the tile has, in the tile's own coordinates.
struct TileRequest {
  Tile* tile;
  ReadRequest request;
};

bool is_one_file(Format format) {
  return format != Format::kDistributed && format != Format::kDeepSpeed &&
         format != Format::kSliced;
}

class ArchiveSource final : public ForeignSource {
 public:
  ArchiveSource(const Part& part, const std::vector<std::string>& as_saved)
      : ForeignSource(
            (is_one_file(part.format) ? part.files[0] : part.files[0].directory()).path()),
        files_(part.files[0].fs().traits()) {
    archives::Contents contents(files_.size_of(files_.add(part.files[0])));
    if (part.format == Format::kDistributed) {
      archives::read_dcp(contents, files_, part.files);
    } else if (part.format == Format::kDeepSpeed) {
      summary_.world_size = archives::read_zero(contents, files_, part.files);
    } else if (part.format == Format::kSliced) {
      archives::read_slices(contents, files_, part.files);
      summary_.world_size = static_cast<int>(part.files.size());
    } else {
      naming_failure(path(), [&] { read_file(contents); });
    }
    records_ = std::move(contents.records);
    graph_ = std::move(contents.graph);
    tiles_ = std::move(contents.tiles);
    passed_over_ = std::move(contents.passed_over);
    asides_ = std::move(contents.asides);
    has_unknown_classes_ = contents.has_unknown_classes;
    naming_failure(path(), [&] {
      if (!is_libtorch(part.format) && part.format != Format::kDeepSpeed)
        normalise_keys(graph_, as_saved);
      check_keys_differ(graph_, walk_keys(graph_));
    });
    finish_opening(contents.producer);
  }

  bool has_unknown_classes() const override { return has_unknown_classes_; }

  Omissions omissions() override {
    Omissions all = ForeignSource::omissions();
    all.insert(asides_.begin(), asides_.end());
    return all;
  }

  // A checksum covers a whole record, so each needed record is first read once to check it.
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    const Workload workload = Workload::plan(options, files_.traits());
    std::vector<TileRequest> wanted = by_tile(requests);
    find_views(wanted, workload);
    Needed needed;
    for (const auto& [tile, request] : wanted) {
      if (tile->view.record) need(*tile->view.record, request.key, needed);
    }
    check(needed, workload);

    const auto reader = std::make_shared<PieceReader>(files_, options);
    std::vector<TileRequest> scattered;
    for (TileRequest& one : wanted) {
      const archives::View& view = one.tile->view;
      if (!view.is_dense()) {
        scattered.push_back(std::move(one));
        continue;
      }
      const auto [file, start] = starts_.at(archives::id_of(*view.record));
      const Piece piece{.box = whole(view.shape),
                        .file = file,
                        .offset = start + view.offset * element_size(view.dtype)};
      reader->add(one.request, view.dtype, {&piece, 1});
    }
    reader->check_files();
    return [this, reader, scattered = std::move(scattered), workload, options] {
      reader->run();
      Scratch scratch;
      for (const TileRequest& one : scattered) read_scattered(one, scratch, workload, options);
    };
  }

  void verify(const IoOptions& options) override {
    starts_.clear();
    verify_tensors(options);
    Needed rest;
    for (const zip::Record& record : records_) need(record, "", rest);
    check(rest, Workload::plan(options, files_.traits()));
  }

 private:
  // Each with the key of a tensor in it, if any.
  using Needed = std::map<archives::RecordId, std::pair<const zip::Record*, std::string_view>>;

  void read_file(archives::Contents& contents) {
    using Kind = archives::Archive::Kind;
    contents.producer = "torch.save";
    if (read_range(*files_.open(0)->file, 0, 1) == "\x80") {
      archives::add_saved_before_zip(contents, files_, 0);
      return;
    }
    archives::Archive archive = archives::Archive::in(files_, 0);
    contents.records = archive.records();
    switch (archive.kind()) {
      case Kind::kOther:
        throw UnsupportedError("it is a zip file, but not one from PyTorch or NumPy");
      case Kind::kNumpy:
        return archives::read_npz(contents, archive);
      case Kind::kSaved:
        archives::add_saved(contents, archive);
        break;
      case Kind::kScript:
        archives::read_script(contents, archive);
        break;
      case Kind::kExported:
        archives::read_exported(contents, archive);
    }
    for (const std::string& name : archive.names_after("extra/"))
      contents.asides[formatted("[extra file {}]", name)] = "it is no part of the state";
  }

  std::vector<TileRequest> by_tile(std::span<const ReadRequest> requests) {
    std::vector<TileRequest> all;
    for (const ReadRequest& request : requests) {
      const BoxIndex index = BoxIndex::of(request.blocks);
      for (Tile& tile : tiles_[request.tensor]) {
        std::vector<Block> blocks;
        for (const size_t i : index.meeting(tile.box)) {
          const Block& block = request.blocks[i];
          const Box common = intersect(tile.box, block.box).value();
          blocks.push_back({translate(common, tile.box.origin, whole(tile.box.shape).origin),
                            translate(common, block.box.origin, block.local_origin).origin});
        }
        if (!blocks.empty())
          all.push_back({&tile, {request.tensor, request.key, request.array, std::move(blocks)}});
      }
    }
    return all;
  }

  static void find_views(const std::vector<TileRequest>& wanted, const Workload& workload) {
    std::set<Tile*> unknown;
    for (const TileRequest& one : wanted) {
      if (one.tile->find) unknown.insert(one.tile);
    }
    const std::vector jobs(unknown.begin(), unknown.end());
    parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t) {
      jobs[job]->view = jobs[job]->find();
      jobs[job]->find = {};
    });
  }

  void need(const zip::Record& record, std::string_view key, Needed& needed) const {
    const archives::RecordId id = archives::id_of(record);
    if (!starts_.contains(id)) needed.try_emplace(id, &record, key);
  }

  void naming_damaged_key(uint32_t file, std::string_view key,
                          const std::function<void()>& work) const {
    try {
      work();
    } catch (const CorruptionError& error) {
      throw CorruptionError(formatted("{} is damaged{}: {}", quote(files_.path(file)),
                                      key.empty() ? "" : " at " + quote(key), error.message()));
    }
  }

  void check(const Needed& needed, const Workload& workload) {
    const std::vector jobs(needed.begin(), needed.end());
    std::vector<archives::RecordId> starts(jobs.size());
    parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t) {
      const auto [record, key] = jobs[job].second;
      naming_damaged_key(record->file, key,
                         [&] { starts[job] = checked_start(*record, workload.window); });
    });
    for (size_t job = 0; job < jobs.size(); ++job) starts_[jobs[job].first] = starts[job];
  }

  // What would cost as much again to read a second time is kept in a local file.
  archives::RecordId checked_start(const zip::Record& record, size_t window) {
    const std::shared_ptr<const OpenFile> opened = files_.open(record.file);
    const ReadableFile& file = *opened->file;
    if (!record.is_compressed && (record.crc == 0 || !files_.is_remote(record.file))) {
      // A small window stays in the cache.
      return {record.file, zip::stream_record(file, record, std::min(window, 256 * kKiB))};
    }
    const auto copy = [&](WritableFile& out) {
      zip::stream_record(file, record, window, [&](Bytes part) { out.append({&part, 1}); });
    };
    return {files_.add_scratch(record.file, copy), 0};
  }

  void read_scattered(const TileRequest& one, Scratch& scratch, const Workload& workload,
                      const IoOptions& options) {
    const archives::View& view = one.tile->view;
    const auto read = [&](uint64_t offset, MutableBytes out) {
      if (!view.record) {
        std::ranges::copy(bytes_of(view.literal).subspan(offset, out.size()), out.begin());
        return;
      }
      const auto [file, start] = starts_.at(archives::id_of(*view.record));
      naming_damaged_key(file, one.request.key,
                         [&] { zip::read_exactly(*files_.open(file)->file, start + offset, out); });
    };
    for (const Block& block : one.request.blocks) {
      if (one.request.array != nullptr)
        archives::gather(view, read, block, *one.request.array, scratch, workload.window);
      if (options.progress) options.progress(volume(block.box.shape) * element_size(view.dtype));
    }
  }

  FileSet files_;
  std::vector<zip::Record> records_;
  std::vector<std::vector<Tile>> tiles_;  // For each tensor.
  Omissions asides_;
  bool has_unknown_classes_ = false;
  // Where the contents lie of each record that has passed its check.
  std::map<archives::RecordId, archives::RecordId> starts_;
};

}  // namespace

std::shared_ptr<Source> open_archive(const Part& part, const std::vector<std::string>& as_saved) {
  return std::make_shared<ArchiveSource>(part, as_saved);
}

}  // namespace torchcairn
