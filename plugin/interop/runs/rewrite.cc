#include "interop/runs/rewrite.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "base/parallel.h"
#include "base/text.h"
#include "engine/writer.h"
#include "format/assets.h"
#include "format/commit.h"
#include "format/deltas.h"
#include "format/exposure.h"
#include "format/file_copy.h"
#include "format/hash.h"
#include "format/names.h"
#include "format/save_audience.h"
#include "graph/exclusion.h"
#include "interop/foreign_source.h"
#include "interop/runs/other_files.h"
#include "layout/box.h"
#include "run/run_record.h"

namespace torchcairn {
namespace {

Extent extent_of(const Piece& piece, const Graph& graph) {
  return {piece.offset,
          volume(piece.box.shape) * element_size(graph.tensors[piece.tensor].stored_dtype)};
}

// One stored piece, as an array of its whole tensor's shape. It reads only into dense memory.
class StoredPiece final : public Array {
 public:
  StoredPiece(PieceFiles& files, const TensorSpec& spec, Piece piece, std::string_view key)
      : Array(spec.stored_dtype, spec.shape), files_(files), piece_(std::move(piece)), key_(key) {}

  // A delta is decoded in large blocks, and through many files. So all of it is read at once.
  void read(const Box& region, const HostView& out) const override {
    if (files_.chunk_size(piece_.file) != kBlockSize) return read_stored(region, out.data);
    const Shape& shape = piece_.box.shape;
    if (decoded_.empty()) {
      decoded_.resize(volume(shape) * element_size(dtype()));
      read_stored(piece_.box, decoded_.data());
    }
    HostArray(decoded_.data(), dtype(), shape)
        .read(translate(region, piece_.box.origin, whole(shape).origin), out);
    given_ += volume(region.shape);
    if (given_ >= volume(shape)) decoded_ = std::vector<std::byte>();
  }
  void write(const Box& /*region*/, const HostView& /*in*/) override {
    throw UnsupportedError("a stored piece cannot be written");
  }

 private:
  void read_stored(const Box& region, std::byte* out) const {
    HostArray target(out, dtype(), region.shape);
    PieceReader reader(files_, {.threads = 1});
    reader.add({piece_.tensor, key_, &target, {{region, whole(region.shape).origin}}}, dtype(),
               {&piece_, 1});
    reader.check_files();
    reader.run();
  }

  PieceFiles& files_;
  Piece piece_;
  std::string_view key_;
  mutable std::vector<std::byte> decoded_;
  mutable int64_t given_ = 0;
};

class Rewriter {
 public:
  Rewriter(NativeSource& source, const Rewrite& request)
      : source_(source),
        request_(request),
        directory_(Location::resolve(source.path())),
        old_(source.manifest().read_all()),
        new_{old_.summary, old_.graph, {{}, {}, old_.table.exposes_assets}, {}},
        files_(source.files().size()) {
    // Deltas know their bases' tensors by their numbers.
    std::vector<TensorId> formers(old_.pieces.size());
    std::iota(formers.begin(), formers.end(), 0);
    if (!request.exclude.empty()) {
      cut_excluded(new_.graph, request.exclude);
      formers = drop_unreachable(new_.graph);
    }
    std::vector<TensorId> renumbered(old_.pieces.size(), kNoId);
    for (const TensorId former : formers) {
      renumbered[former] = static_cast<TensorId>(new_.pieces.size());
      new_.pieces.emplace_back();
    }
    if (!request.exclude.empty() || (old_.summary.needs_base() && !request.has_bases))
      new_.summary.delta.reset();
    for (const Piece& piece : old_.pieces | std::views::join) {
      if (renumbered[piece.tensor] != kNoId)
        files_[piece.file].kept.emplace_back(piece).tensor = renumbered[piece.tensor];
    }
    for (size_t i = 0; std::vector<Extent>& extents : extents_of(old_)) {
      File& file = files_[i];
      file.is_whole = old_.table.files[i++].is_delta() ? new_.summary.delta.has_value()
                                                       : file.kept.size() == extents.size();
      file.extents = std::move(extents);
    }
  }

  Summary run() && {
    const Location destination = limited_to(request_.destination, checkpoint_audience(directory_));
    // A step stays on its branch of the nodes' line.
    Commit commit(destination, false, NodeLine::branch_of(old_.summary.save_id));
    commit.sync_marker();
    new_.summary.save_id = commit.save_id();
    const Location home = directory_of_save(destination, commit.save_id());
    carry_assets(home);
    carry_whole_files(home);
    write_remains(home);
    amend_summary();
    const auto finish = [&] {
      commit.finish(new_, 0, [&](const std::string& save_id) {
        if (save_id != request_.replaces)
          throw ConflictError("another writer has saved to " + destination.quoted());
      });
    };
    if (is_in_place()) {
      withdraw_dropped_files();
      finish();
    } else {
      commit_and_expose(destination, new_, finish);
      carry_edits(directory_, destination, new_.table);
    }
    set_modified(destination, new_.summary.time);  // Lightning takes the youngest for the last.
    if (request_.shared != nullptr) request_.shared->add(destination, new_.table.files);
    return new_.summary;
  }

 private:
  struct File {
    std::vector<Extent> extents;
    std::vector<Piece> kept;
    bool is_whole = true;  // Copied unchanged.
  };

  std::string_view suffix() const {
    return old_.table.exposes_assets ? kHiddenDataSuffix : kDataSuffix;
  }
  bool is_in_place() const { return directory_.path() == request_.destination.path(); }

  // All else at the top stays as it is, with any edits.
  void withdraw_dropped_files() const {
    for (uint32_t number = 0; number < files_.size(); ++number) {
      const std::string& name = old_.table.files[number].exposed_as;
      if (!name.empty() && !files_[number].is_whole)
        directory_.fs().remove((directory_ / name).path());
    }
  }

  void carry_assets(const Location& home) {
    std::map<std::string, Asset> assets;
    for (const AssetFile& asset : old_.table.assets) {
      if (!source_.asset_file(asset).stat()) source_.stream_asset(asset, [](auto) {});  // Throws.
      assets[asset.name] = {{}, source_.asset_file(asset).path(), asset.is_json};
    }
    std::map<std::string, std::string> hashes;
    for (const AssetFile& copy : write_assets(home / assets_name(new_.summary.save_id), assets))
      hashes[copy.name] = copy.hash;
    for (const AssetFile& asset : new_.table.assets = old_.table.assets) {
      if (hashes[asset.name] != asset.hash)
        throw CorruptionError(
            formatted("the asset {} fails its checksum", source_.asset_file(asset).quoted()));
    }
  }

  void carry_whole_files(const Location& home) {
    std::vector<uint32_t> whole;
    for (uint32_t number = 0; number < files_.size(); ++number) {
      if (!files_[number].is_whole) continue;
      DataFile file = old_.table.files[number];
      file.name =
          data_file_name(new_.summary.save_id, writer_of(file.name), whole.size(), suffix());
      for (const Piece& piece : old_.table.carried) {
        if (piece.file == number) new_.table.carried.emplace_back(piece).file = whole.size();
      }
      add_file(std::move(file), files_[number].kept);
      whole.push_back(number);
    }
    const Workload workload =
        std::min(Workload::plan_converting(request_.io, home.fs().traits()),
                 Workload::plan_converting(request_.io, source_.traits()),
                 [](const Workload& a, const Workload& b) { return a.threads > b.threads; });
    parallel_for(whole.size(), workload.threads, [&](size_t i, size_t) {
      const DataFile& file = old_.table.files[whole[i]];
      const FileCopy copy{file, files_[whole[i]].extents, workload.window, request_.io.progress};
      const Location target = home / new_.table.files[i].name;
      try {
        if (!link_twin(copy, target))
          copy.write(*source_.open(whole[i])->file, directory_ / file.name, target);
      } catch (const CorruptionError&) {
        if (!file.is_delta()) name_damaged_key(files_[whole[i]]);
        throw;
      }
    });
  }

  // Throws, unless the damage lies in no tensor.
  void name_damaged_key(const File& file) const {
    const KeyIndex keys(new_.graph);
    PieceReader reader(source_, {.threads = 1});
    for (const Piece& piece : file.kept)
      reader.add_to_verify(piece, keys.key_of(piece.tensor),
                           new_.graph.tensors[piece.tensor].stored_dtype);
    reader.check_files();
    reader.run();
  }

  // The check comes first, or one flipped bit would spread to every step that shares the file.
  bool link_twin(const FileCopy& copy, const Location& target) const {
    if (target.is_on_object_store()) return false;
    const Location own = directory_ / copy.file.name;
    if (is_in_place()) copy.check(own);
    const Location* twin = is_in_place() ? &own : sound_twin(copy);
    return twin != nullptr && target.fs().link(twin->path(), target.path());
  }

  const Location* sound_twin(const FileCopy& copy) const {
    const Location* twin = request_.shared != nullptr ? request_.shared->find(copy.file) : nullptr;
    try {
      if (twin != nullptr) copy.check(*twin);
      return twin;
    } catch (const CorruptionError&) {
      return nullptr;
    }
  }

  // What is kept of the files that also hold what goes. Each gives a file of its own, so that what
  // steps have shared comes out the same.
  void write_remains(const Location& home) {
    const KeyIndex keys(new_.graph);
    std::deque<StoredPiece> arrays;
    std::vector<std::vector<TensorSlice>> slices(files_.size());
    int rank = 0;  // One whose names are free.
    for (uint32_t number = 0; number < files_.size(); ++number) {
      const DataFile& file = old_.table.files[number];
      rank = std::max(rank, writer_of(file.name) + 1);
      if (files_[number].is_whole) continue;
      if (!file.exposed_as.empty() && !files_[number].kept.empty()) {
        throw InvalidArgumentError(formatted(
            "{} would lose some of its tensors, and other programs would take it for whole. "
            "Exclude all of them or none",
            (directory_ / file.exposed_as).quoted()));
      }
      for (const Piece& piece : files_[number].kept) {
        const TensorSpec& spec = new_.graph.tensors[piece.tensor];
        const std::string_view key = keys.key_of(piece.tensor);
        slices[number].push_back({piece.tensor, key, &spec, spec.stored_dtype, piece.box,
                                  &arrays.emplace_back(source_.decoded_files(), spec, piece, key),
                                  piece.box.origin});
      }
    }
    DataWriter writer(home, new_.summary.save_id, rank, request_.io, suffix());
    std::vector<FilePlan> plans;
    for (const std::vector<TensorSlice>& of_one : slices) writer.share_out(of_one, plans);
    writer.write(std::move(plans));
    Report report = writer.take_report();
    std::vector<File> written(report.files.size());
    for (Piece& piece : report.pieces) {
      written[piece.file].extents.push_back(extent_of(piece, new_.graph));
      written[piece.file].kept.push_back(std::move(piece));
    }
    for (size_t i = 0; i < written.size(); ++i) {
      share({report.files[i], written[i].extents, writer.workload().window}, home);
      add_file(std::move(report.files[i]), std::move(written[i].kept));
    }
  }

  // Puts a link in the place of a new file.
  void share(const FileCopy& copy, const Location& home) const {
    const Location* twin = home.is_on_object_store() ? nullptr : sound_twin(copy);
    const Location link = home / data_file_name(new_.summary.save_id, INT32_MAX, 0);
    if (twin != nullptr && home.fs().link(twin->path(), link.path()))
      home.fs().rename(link.path(), (home / copy.file.name).path());
  }

  void add_file(DataFile file, std::vector<Piece> pieces) {
    for (Piece& piece : pieces) {
      piece.file = new_.table.files.size();
      new_.pieces[piece.tensor].push_back(std::move(piece));
    }
    new_.table.files.push_back(std::move(file));
  }

  void amend_summary() {
    Summary& summary = new_.summary;
    summary.first_id = old_.summary.identity();
    if (!is_in_place()) summary.copied_from = hash_of(directory_.path());
    if (request_.exclude.empty()) return;
    // A live run may have added metrics meanwhile, or pruned the step.
    summary.record = ManifestReader(directory_).summary().record;
    std::ranges::copy(request_.exclude, std::back_inserter(summary.trimmed));
    count_tensors(new_.graph, summary);
    if (summary.inference &&
        Selection({}, request_.exclude).of(*summary.inference) == Selected::kNo)
      summary.inference.reset();
  }

  NativeSource& source_;
  const Rewrite& request_;
  Location directory_;
  Manifest old_;
  Manifest new_;
  std::vector<File> files_;  // Parallel to the old table.
};

}  // namespace

// An exposed file is left out, since other programs know it under its other name.
void SharedFiles::add(const Location& directory, const std::vector<DataFile>& files) {
  for (const DataFile& file : files) {
    if (file.exposed_as.empty())
      by_contents_.insert_or_assign(file.contents(), directory / file.name);
  }
}

const Location* SharedFiles::find(const DataFile& file) const {
  const auto found = by_contents_.find(file.contents());
  return found == by_contents_.end() ? nullptr : &found->second;
}

Summary rewrite(NativeSource& source, const Rewrite& request) {
  return source.unless_replaced([&] { return Rewriter(source, request).run(); });
}

uint64_t bytes_under(NativeSource& source, const std::vector<std::string>& keys) {
  Graph rest = source.graph_by_rank();
  Summary before;
  Summary after;
  count_tensors(rest, before);
  cut_excluded(rest, keys);
  drop_unreachable(rest);
  count_tensors(rest, after);
  return before.tensor_bytes - after.tensor_bytes;
}

}  // namespace torchcairn
