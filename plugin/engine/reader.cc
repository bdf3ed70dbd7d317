#include "engine/reader.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "engine/pinned_memory.h"
#include "format/hash.h"
#include "graph/keys.h"
#include "layout/box.h"
#include "layout/box_index.h"
#include "layout/coverage.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A read is widened to whole chunks, and should still fit in a pinned buffer.
constexpr size_t kRoomForWholeChunks = 192 * kKiB;

// The smallest box around `wanted` whose elements follow each other in the piece.
Box stored_span(const Box& piece, Box wanted) {
  size_t axis = 0;
  while (axis < wanted.shape.size() && wanted.shape[axis] == 1) ++axis;
  for (++axis; axis < wanted.shape.size(); ++axis) {
    wanted.origin[axis] = piece.origin[axis];
    wanted.shape[axis] = piece.shape[axis];
  }
  return wanted;
}

// If it can, a slab holds whole rows and whole chunks, so that no chunk is read twice.
uint64_t slab_size(const Box& piece, uint64_t piece_size, uint64_t chunk, uint64_t window) {
  if (piece_size <= window) return window;
  const uint64_t row = piece_size / piece.shape[0];
  const uint64_t period = row > window ? chunk : std::lcm(row, chunk);
  return period > window ? window : window / period * period;
}

bool is_one_run(const Array* array, const Box& region, DType dtype) {
  std::vector<MutableBytes> runs;
  return array != nullptr && append_direct_runs(*array, region, dtype, runs) && runs.size() == 1;
}

uint64_t elements_before(const Box& piece, const Shape& point) {
  uint64_t count = 0;
  for (size_t axis = 0; axis < point.size(); ++axis) {
    count = count * piece.shape[axis] + (point[axis] - piece.origin[axis]);
  }
  return count;
}

// Whether one read into a buffer serves both units. Many small boxes, or columns, may all lie in
// the same chunks.
bool share_bytes(const auto& a, const auto& b, uint64_t window) {
  const bool are_buffered_anyway = !a.slab_shape.empty() && !b.slab_shape.empty();
  return a.file == b.file && a.begin == b.begin && a.end == b.end &&
         (are_buffered_anyway || a.end - a.begin <= window);
}

// As its launcher says. A restore is local unless it is given a group.
bool is_one_of_several_ranks() {
  for (const char* name :
       {"LOCAL_WORLD_SIZE", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS"}) {
    if (const char* size = std::getenv(name))  // NOLINT(*-mt-unsafe): there is no other way.
      return parse_int(size) > 1;
  }
  return false;
}

// Starts a new stretch at each item for which ends_before(stretch's first, previous, item) is true.
template <typename T>
std::vector<std::span<const T>> stretches(std::span<const T> items, const auto& ends_before) {
  std::vector<std::span<const T>> found;
  for (size_t first = 0, end = 1; first < items.size(); ++end) {
    if (end < items.size() && !ends_before(items[first], items[end - 1], items[end])) continue;
    found.push_back(items.subspan(first, end - first));
    first = end;
  }
  return found;
}

}  // namespace

struct PieceReader::Worker {
  // Where a unit's bytes land.
  struct Landing {
    size_t first_run;
    size_t end_run;
    std::byte* staged;
  };

  explicit Worker(const Workload& workload) : ring(workload.pinned) {}

  Scratch scratch;
  PinnedRing ring;
  std::vector<MutableBytes> runs;
  std::vector<Landing> landings;
  std::string hashes;
};

PieceReader::PieceReader(PieceFiles& files, IoOptions options)
    : files_(files),
      options_(std::move(options)),
      traits_(files.traits()),
      workload_(Workload::plan(options_, traits_)) {}

void PieceReader::add(const ReadRequest& request, DType stored_dtype,
                      std::span<const Piece> pieces) {
  // Threads queue up for a device's driver, so each copy is as large as a pinned buffer allows.
  if (request.array != nullptr && request.array->device() != nullptr)
    workload_.window = workload_.pinned - kRoomForWholeChunks;
  int64_t elements = 0;
  for (const Block& block : request.blocks) elements += volume(block.box.shape);
  const uint64_t bytes = elements * element_size(stored_dtype);
  for (const Piece& piece : pieces) elements -= volume(piece.box.shape);
  bytes_to_verify_ += request.array == nullptr ? bytes : 0;
  bytes_of_wholes_ += elements >= 0 ? bytes : 0;
  std::optional<BoxIndex> index;
  for (const Block& block : request.blocks) {
    if (pieces.size() == 1 && pieces[0].box == block.box) {
      add_piece(request, block, stored_dtype, pieces[0], block.box);
      continue;
    }
    std::deque<Box> overlaps;
    std::vector<const Box*> found;
    if (!index) index = BoxIndex::of(pieces);
    for (const size_t i : index->meeting(block.box)) {
      std::optional<Box> wanted = intersect(pieces[i].box, block.box);
      if (!wanted) continue;
      add_piece(request, block, stored_dtype, pieces[i], *wanted);
      found.push_back(&overlaps.emplace_back(std::move(*wanted)));
    }
    if (const auto fault = check_coverage(block.box, found)) {
      throw CorruptionError(
          formatted("the index of {} is damaged: {}", key_text(request.key), fault->to_string()));
    }
  }
}

void PieceReader::add_bytes(const Piece& piece, std::string_view key, DType stored_dtype,
                            uint64_t offset, Array& out) {
  Piece flat = piece;
  flat.box = whole({volume(piece.box.shape) * static_cast<int64_t>(element_size(stored_dtype))});
  const Box wanted{{static_cast<int64_t>(offset)}, out.shape()};
  add({piece.tensor, key, &out, {{wanted, {0}}}}, DType::kUInt8, {&flat, 1});
}

void PieceReader::add_to_verify(const Piece& piece, std::string_view key, DType stored_dtype) {
  add({piece.tensor, key, nullptr, {{piece.box, piece.box.origin}}}, stored_dtype, {&piece, 1});
}

void PieceReader::add_piece(const ReadRequest& request, const Block& block, DType dtype,
                            const Piece& piece, const Box& wanted) {
  if (volume(piece.box.shape) * element_size(dtype) <= workload_.window) {
    cut_into_units(request, block, dtype, piece, wanted);
  } else {
    large_reads_.push_back(
        {{request.tensor, request.key, request.array, {block}}, dtype, piece, wanted});
  }
}

void PieceReader::cut_into_units(const ReadRequest& request, const Block& block, DType dtype,
                                 const Piece& piece, const Box& wanted) {
  const uint64_t element = element_size(dtype);
  const uint64_t piece_size = volume(piece.box.shape) * element;
  const uint64_t chunk = std::max<uint64_t>(files_.chunk_size(piece.file), element);
  uint64_t slab_bytes = slab_size(piece.box, piece_size, chunk, workload_.window);
  // The budget limits buffers. What lands in one run of its array needs none, and so can take as
  // few requests as the file system likes.
  if (piece_size > workload_.window && traits_.read_size > workload_.window &&
      wanted == piece.box &&
      is_one_run(request.array, translate(wanted, block.box.origin, block.local_origin), dtype)) {
    const uint64_t larger = slab_size(piece.box, piece_size, chunk, traits_.read_size);
    const uint64_t row = piece_size / piece.box.shape[0];
    if (piece_size <= larger || (larger % row == 0 && larger % chunk == 0)) slab_bytes = larger;
  }
  const auto slab_elements = static_cast<int64_t>(slab_bytes / element);
  for_each_slab(stored_span(piece.box, wanted), slab_elements, [&](const Box& slab) {
    std::optional<Box> target = intersect(slab, wanted);
    if (!target) return;
    const uint64_t start = elements_before(piece.box, slab.origin) * element;
    const uint64_t stop = start + volume(slab.shape) * element;
    const uint64_t begin = start / chunk * chunk;
    const uint64_t end = std::min(chunk_count(stop, chunk) * chunk, piece_size);
    Unit& unit = units_.emplace_back(Unit{piece.file,
                                          piece.offset + begin,
                                          piece.offset + end,
                                          piece.first_chunk + begin / chunk,
                                          start - begin,
                                          dtype,
                                          {},
                                          {},
                                          {},
                                          request.array,
                                          request.key});
    if (*target != slab) {
      unit.slab_shape = slab.shape;
      unit.start_in_slab = translate(*target, slab.origin, whole(slab.shape).origin).origin;
    }
    unit.target = translate(std::move(*target), block.box.origin, block.local_origin);
  });
}

std::shared_ptr<const OpenFile> PieceReader::open_for(uint32_t file, std::string_view key) {
  try {
    return files_.open(file);
  } catch (const CorruptionError& error) {
    throw CorruptionError(formatted("{}. It holds {}", error.message(), key_text(key)));
  }
}

void PieceReader::check_files() {
  std::map<uint32_t, std::string_view> keys_by_file;
  for (const Unit& unit : units_) keys_by_file.try_emplace(unit.file, unit.key);
  for (const LargeRead& read : large_reads_)
    keys_by_file.try_emplace(read.piece.file, read.request.key);
  const std::vector files(keys_by_file.begin(), keys_by_file.end());
  parallel_for(files.size(), workload_.threads,
               [&](size_t i, size_t) { open_for(files[i].first, files[i].second); });

  for (const auto& [request, dtype, piece, wanted] : std::exchange(large_reads_, {}))
    cut_into_units(request, request.blocks[0], dtype, piece, wanted);
  const auto position = [](const Unit& unit) {
    return std::tuple(unit.file, unit.begin, unit.end);
  };
  if (!std::ranges::is_sorted(units_, {}, position)) std::ranges::sort(units_, {}, position);
}

// A restore may follow a check, a small read may come again, and each of a node's ranks needs all
// of a tensor that is not sharded.
bool PieceReader::is_read_once(uint64_t total) const {
  const size_t spare_memory = options_.memory_budget / 2 / workload_.threads;
  return total >= 64 * kMiB && spare_memory >= ReadableFile::kMemoryPastCache &&
         bytes_to_verify_ < total / 2 &&
         (bytes_of_wholes_ < total / 2 || !is_one_of_several_ranks());
}

void PieceReader::run() {
  uint64_t total = 0;
  for (size_t i = 0; i < units_.size(); ++i) {
    if (i == 0 || !share_bytes(units_[i - 1], units_[i], workload_.window))
      total += units_[i].end - units_[i].begin;
  }
  // A stint is a stretch of one file that one thread reads in order, so the kernel reads ahead.
  // An object store spends about as much on starting a request as on a megabyte or two of it.
  const auto [stints_of_thread, longest] =
      traits_.is_object_store ? std::pair(2, 128 * kMiB) : std::pair(16, 32 * kMiB);
  const uint64_t stint =
      std::clamp<uint64_t>(total / workload_.threads / stints_of_thread, workload_.window,
                           std::max(workload_.window, longest));
  const auto stints =
      stretches<Unit>(units_, [&](const Unit& first, const Unit& last, const Unit& next) {
        if (share_bytes(last, next, workload_.window)) return false;
        return next.file != first.file || next.end - first.begin > stint;
      });
  const auto ends_batch = [&](const Unit& first, const Unit& last, const Unit& next) {
    if (share_bytes(last, next, workload_.window)) return false;
    return next.begin < last.end || next.begin - last.end > traits_.read_gap ||
           next.end - first.begin + (&next - &first) * aligned_size(1) > workload_.window;
  };
  const bool spares_cache = is_read_once(total);
  std::deque<Worker> workers;
  while (workers.size() < workload_.threads) workers.emplace_back(workload_);
  // Each lane is a run of consecutive stints. Jobs take turns among the lanes, so that every stint
  // starts where an earlier one ended, and the kernel has already read ahead there.
  const size_t lanes = workload_.threads;
  const size_t lane_length = (stints.size() + lanes - 1) / lanes;
  parallel_for(lanes * lane_length, lanes, [&](size_t job, size_t worker) {
    const size_t i = job % lanes * lane_length + job / lanes;
    if (i >= stints.size()) return;
    const std::shared_ptr<const OpenFile> file = open_for(stints[i][0].file, stints[i][0].key);
    using Batch = std::span<const Unit>;
    const std::vector<Batch> batches = stretches<Unit>(stints[i], ends_batch);
    const auto is_apart = [](Batch, Batch last, Batch next) {
      return next.front().begin != last.back().end;
    };
    for (const auto adjoining : stretches<Batch>(batches, is_apart)) {
      const uint64_t begin = adjoining.front().front().begin;
      const uint64_t size = adjoining.back().back().end - begin;
      auto ahead = spares_cache ? file->file->past_cache(begin, size) : nullptr;
      if (!ahead) ahead = file->file->in_order(begin, size);
      for (const Batch batch : adjoining)
        read_batch(batch, ahead ? *ahead : *file->file, file->hashes, workers[worker]);
    }
  });
  for (Worker& worker : workers) worker.ring.wait();
}

void PieceReader::read_batch(std::span<const Unit> units, const ReadableFile& file,
                             std::string_view hashes, Worker& worker) const {
  const uint64_t begin = units.front().begin;
  const uint64_t size = units.back().end - begin;
  const uint64_t chunk_size = files_.chunk_size(units[0].file);
  const auto on_device = std::ranges::find_if(units, [](const Unit& unit) {
    return unit.array != nullptr && unit.array->device() != nullptr;
  });
  const auto repeats = [&](size_t i) {
    return i > 0 && i < units.size() && share_bytes(units[i - 1], units[i], workload_.window);
  };
  size_t room = size;
  for (size_t i = 0; i < units.size(); ++i) room += repeats(i) ? 0 : aligned_size(1);
  std::byte* const scratch =
      on_device != units.end()
          ? worker.ring.take_next(room, *on_device->array->device())
          : worker.scratch.reserve(std::max(room, workload_.window + 2 * chunk_size));
  size_t used = 0;
  const auto into_scratch = [&](uint64_t bytes) {
    if (bytes > 0) worker.runs.emplace_back(scratch + used, bytes);
    used += bytes;
  };

  worker.runs.clear();
  worker.landings.clear();
  uint64_t position = begin;
  for (size_t i = 0; i < units.size(); ++i) {
    const Unit& unit = units[i];
    if (repeats(i)) {
      worker.landings.push_back(
          {0, 0, worker.landings.back().staged - units[i - 1].lead + unit.lead});
      continue;
    }
    into_scratch(unit.begin - position);
    position = unit.end;
    used = aligned_size(used);
    const size_t first_run = worker.runs.size();
    into_scratch(unit.lead);
    std::byte* staged = scratch + used;
    uint64_t rest = unit.end - unit.begin - unit.lead;
    if (unit.array != nullptr && unit.slab_shape.empty() && !repeats(i + 1) &&
        append_direct_runs(*unit.array, unit.target, unit.dtype, worker.runs)) {
      staged = nullptr;
      rest -= volume(unit.target.shape) * element_size(unit.dtype);
    }
    into_scratch(rest);
    worker.landings.push_back({first_run, worker.runs.size(), staged});
  }

  const uint64_t reached = begin + file.read(begin, worker.runs);
  for (size_t i = 0; i < units.size(); ++i) {
    const Unit& unit = units[i];
    const Worker::Landing& landing = worker.landings[i];
    if (unit.end > reached) fail(unit, "is cut short");
    if (chunk_size > 0 && !repeats(i)) {
      worker.hashes.clear();
      ChunkHasher hasher(unit.end - unit.begin, chunk_size, worker.hashes);
      for (size_t run = landing.first_run; run < landing.end_run; ++run)
        hasher.update(worker.runs[run]);
      if (hashes.compare(unit.first_chunk * kHashSize, worker.hashes.size(), worker.hashes) != 0) {
        fail(unit, "fails its checksum");
      }
    }
    if (unit.array == nullptr || landing.staged == nullptr) continue;
    const Shape& stored = unit.slab_shape.empty() ? unit.target.shape : unit.slab_shape;
    start_copy_in(*unit.array, unit.target,
                  HostView::dense(landing.staged, unit.dtype, stored).from(unit.start_in_slab),
                  worker.ring.pending());
  }
  note_progress();
  if (options_.progress) options_.progress(size);
}

void PieceReader::fail(const Unit& unit, std::string_view complaint) const {
  throw CorruptionError(formatted("{} {} in {}, between bytes {} and {}", key_text(unit.key),
                                  complaint, quote(files_.path(unit.file)), unit.begin, unit.end));
}

}  // namespace torchcairn
