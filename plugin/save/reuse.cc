#include "save/reuse.h"

#include <algorithm>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/hash.h"
#include "format/names.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "restore/native_source.h"
#include "save/earlier_files.h"

namespace torchcairn {
namespace {

constexpr size_t kSpareFiles = 12;
constexpr uint64_t kBatchBytes = 32 * kMiB;

enum class FileChange : uint8_t { kUnknown, kChanged, kUnchanged, kLinked };

class Reuse {
 public:
  Reuse(const Location& previous, const std::vector<TensorSlice>& pieces,
        std::vector<FileChange>& changes)
      : directory_(previous),
        previous_(previous),
        pieces_(pieces),
        changes_(changes),
        twins_(pieces.size()),
        non_finite_(pieces.size()) {}

  void find_twins(int rank) {
    const Graph& graph = previous_.graph_by_rank();
    const std::vector<DataFile>& files = previous_.files();
    const std::string own_prefix = formatted("{}-{}-", previous_.summary().save_id, rank);
    const auto own = [&](const std::string&, const Vertex& vertex) {
      return vertex.child(std::to_string(rank));
    };
    const KeyIndex keys(graph, {.choose_rank = own});
    std::map<std::tuple<std::string_view, DType, Box>, size_t> live;
    for (size_t i = 0; i < pieces_.size(); ++i)
      live[{pieces_[i].key, pieces_[i].stored_dtype, pieces_[i].box}] = i;

    for (TensorId tensor = 0; tensor < graph.tensors.size(); ++tensor) {
      for (const Piece& piece : previous_.manifest().pieces(tensor)) {
        const DataFile& file = files[piece.file];
        if (!file.name.starts_with(own_prefix) || !file.exposed_as.empty() || file.is_delta())
          continue;
        const auto twin =
            live.find({keys.key_of(tensor), graph.tensors[tensor].stored_dtype, piece.box});
        members_[piece.file].push_back(twin == live.end() ? std::nullopt
                                                          : std::optional(twin->second));
        if (twin != live.end()) twins_[twin->second] = piece;
      }
    }
  }

  void compare(const Workload& workload) {
    std::deque<SliceStream> streams;
    for (size_t i = 0; i < workload.threads; ++i) streams.emplace_back(workload, [](auto) {});
    const std::vector<std::vector<size_t>> batches = batches_with_twins();
    parallel_for(batches.size(), workload.threads, [&](size_t job, size_t worker) {
      const std::vector<size_t>& batch = batches[job];
      const uint32_t file = twins_[batch[0]].file;
      std::vector<const TensorSlice*> slices;
      for (const size_t i : batch) slices.push_back(&pieces_[i]);
      const auto digests = digest_slices(slices, previous_.chunk_size(file), streams[worker]);
      const std::shared_ptr<const OpenFile> before = previous_.open(file);
      for (size_t i = 0; i < batch.size(); ++i) {
        const size_t first = twins_[batch[i]].first_chunk * kHashSize;
        const std::string& hashes = digests[i].hashes;
        const bool same = before->hashes.compare(first, hashes.size(), hashes) == 0;
        non_finite_[batch[i]] = digests[i].non_finite;
        changes_[batch[i]] = same ? FileChange::kUnchanged : FileChange::kChanged;
      }
    });
  }

  void link(DataWriter& writer) {
    const std::vector<Unchanged> files = worth_linking(writer);
    if (files.empty()) return;
    const EarlierFiles earlier(directory_, previous_.manifest().read_all());
    const std::vector<DataFile>& data = previous_.files();
    std::vector<std::optional<Location>> places;
    while (places.size() < files.size()) places.emplace_back(writer.next_place());
    parallel_for(files.size(), writer.workload().threads, [&](size_t i, size_t) {
      if (!earlier.pass_on(data[files[i].file].contents(), places[i].value())) places[i].reset();
    });
    for (size_t number = 0; number < files.size(); ++number) {
      const std::optional<Location>& place = places[number];
      if (!place) continue;
      std::vector<Piece> adopted;
      for (const size_t i : files[number].pieces) {
        adopted.emplace_back(twins_[i]).tensor = pieces_[i].tensor;
        changes_[i] = FileChange::kLinked;
        if (const auto& found = non_finite_[i]) writer.note_non_finite(*found);
      }
      writer.adopt(*place, data[files[number].file], std::move(adopted));
    }
  }

 private:
  struct Unchanged {
    uint32_t file = 0;
    std::vector<size_t> pieces;
  };

  // Pieces whose twins are in one file. A device copies them together.
  std::vector<std::vector<size_t>> batches_with_twins() const {
    std::vector<std::vector<size_t>> batches;
    for (const auto& [file, members] : members_) {
      uint64_t bytes = kBatchBytes;
      for (const std::optional<size_t>& i : members) {
        if (!i || twins_[*i].file != file) continue;
        if (bytes >= kBatchBytes) {
          batches.emplace_back();
          bytes = 0;
        }
        batches.back().push_back(*i);
        bytes += pieces_[*i].bytes();
      }
    }
    return batches;
  }

  // Each step may add a file of what has just stopped changing. So when there are far more than
  // writing afresh would make, the smaller half is written again, together.
  std::vector<Unchanged> worth_linking(const DataWriter& writer) {
    const auto size_of = [&](const Unchanged& each) { return previous_.files()[each.file].size; };
    std::vector<Unchanged> files;
    uint64_t bytes = 0;
    for (const auto& [file, members] : members_) {
      Unchanged unchanged{file, {}};
      for (const std::optional<size_t>& i : members) {
        if (i && changes_[*i] == FileChange::kUnchanged) unchanged.pieces.push_back(*i);
      }
      if (unchanged.pieces.size() < members.size()) continue;
      bytes += size_of(files.emplace_back(std::move(unchanged)));
    }
    const size_t most = kSpareFiles + 4 * writer.file_count_for(bytes);
    if (files.size() <= most) return files;
    std::ranges::stable_sort(files, std::greater(), size_of);
    files.resize(most / 2);
    return files;
  }

  Location directory_;
  NativeSource previous_;
  const std::vector<TensorSlice>& pieces_;
  std::vector<FileChange>& changes_;
  std::vector<Piece> twins_;
  std::vector<std::optional<NonFinite>> non_finite_;
  // For each of this rank's files, the live piece that stands for each of its pieces.
  std::map<uint32_t, std::vector<std::optional<size_t>>> members_;
};

}  // namespace

bool reuse_exposed_file(const std::optional<Location>& previous, const FilePlan& plan,
                        DataWriter& writer) {
  const auto is_trained = [](const FilePlan::Item& it) {
    return it.slice != nullptr && it.slice->spec->traits.parameter &&
           !it.slice->spec->traits.frozen;
  };
  if (!previous || !plan.pickle.empty() || std::ranges::any_of(plan.items, is_trained))
    return false;
  bool is_linked = false;
  attempt_reuse([&] {
    const Manifest manifest = ManifestReader(*previous).read_all();
    const std::vector<DataFile>& files = manifest.table.files;
    const auto old = std::ranges::find(files, plan.exposed_as, &DataFile::exposed_as);
    if (old == files.end()) return;
    SliceStream nowhere(writer.workload(), [](auto) {});
    Report same = encode_file(plan, nowhere);
    if (same.files[0].contents() != old->contents()) return;
    const Location place = writer.next_place();
    is_linked = EarlierFiles(*previous, manifest).pass_on(old->contents(), place);
    if (!is_linked) return;
    writer.adopt(place, *old, std::move(same.pieces));
    if (same.non_finite) writer.note_non_finite(*same.non_finite);
  });
  return is_linked;
}

std::vector<std::vector<TensorSlice>> reuse_unchanged(const std::optional<Location>& previous,
                                                      int rank, std::vector<TensorSlice> pieces,
                                                      DataWriter& writer) {
  std::vector<FileChange> changes(pieces.size(), FileChange::kUnknown);
  attempt_reuse([&] {
    if (!previous) return;
    Reuse reuse(*previous, pieces, changes);
    reuse.find_twins(rank);
    reuse.compare(writer.workload());
    reuse.link(writer);
  });
  std::vector<std::vector<TensorSlice>> batches(2);
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (changes[i] == FileChange::kLinked) continue;
    const bool lasting = changes[i] == FileChange::kUnknown ? pieces[i].spec->traits.frozen
                                                            : changes[i] == FileChange::kUnchanged;
    batches[lasting ? 0 : 1].push_back(std::move(pieces[i]));
  }
  return batches;
}

}  // namespace torchcairn
