#include "interop/foreign_source.h"

#include "base/limits.h"
#include "base/log.h"
#include "base/text.h"
#include "layout/box.h"
#include "layout/coverage.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::shared_ptr<const OpenFile> open_present(const Location& location) {
  try {
    return std::make_shared<OpenFile>(OpenFile{location.open(), {}});
  } catch (const NotFoundError&) {
    throw CorruptionError(location.quoted() + " is missing");
  }
}

}  // namespace

void ForeignSource::finish_opening(std::string producer) {
  if (graph_.nodes.size() > kMaxNodes)
    throw UnsupportedError(formatted("{} holds more than {} things", quote(path_), kMaxNodes));
  summary_.producer = std::move(producer);
  if (const std::optional<FileInfo> info = Location::resolve(path_).stat())
    summary_.time = info->modified;
  count_tensors(graph_, summary_);

  std::vector<std::string> lines;
  for (const auto& [key, reason] : unreadable_)
    lines.push_back(formatted("{} ({})", quote(key), reason));
  if (!lines.empty())
    log_warning(formatted("{} holds what cannot be read: {}", quote(path_), join_first(lines, 20)));
}

Source::Reading FileSource::prepare(std::span<const ReadRequest> requests,
                                    const IoOptions& options) {
  PieceFiles& files = *this;
  const auto reader = std::make_shared<PieceReader>(files, options);
  for (const ReadRequest& request : requests)
    reader->add(request, graph_.tensors[request.tensor].stored_dtype, pieces_[request.tensor]);
  reader->check_files();
  return [reader] { reader->run(); };
}

uint32_t FileSource::add_file(const Location& file) {
  const auto number = static_cast<uint32_t>(files_.size());
  files_.push_back({file, held_.get(number, [&] { return open_present(file); })->file->size()});
  return number;
}

TensorId FileSource::add_tensor(DType dtype, Shape shape, std::vector<Piece> pieces) {
  pieces_.push_back(std::move(pieces));
  return graph_.add_tensor({dtype, dtype, std::move(shape)});
}

std::shared_ptr<const OpenFile> FileSource::open(uint32_t file) {
  const File& known = files_[file];
  HeldFiles::File opened = held_.get(file, [&] { return open_present(known.location); });
  if (opened->file->size() != known.size)
    throw ReplacedError(known.location.quoted() + " changed while it was being read");
  return opened;
}

std::string read_description(const Location& file) {
  const std::shared_ptr<const OpenFile> opened = open_present(file);
  if (opened->file->size() > kMaxSectionBytes)
    throw CorruptionError(
        formatted("{} is larger than {}", file.quoted(), size_text(kMaxSectionBytes)));
  return read_range(*opened->file, 0, kMaxSectionBytes);
}

std::string shard_suffix(size_t number, size_t count) {
  return formatted("-{:05}-of-{:05}", number, count);
}

bool is_storable(const Shape& shape, size_t element_size) {
  return is_valid_shape(shape) && volume(shape) <= INT64_MAX / static_cast<int64_t>(element_size);
}

void check_tiling(const Shape& shape, std::span<const Box* const> boxes, const std::string& what) {
  std::vector<const Box*> filled;
  for (const Box* box : boxes) {
    if (!lies_within(*box, shape))
      throw CorruptionError(
          formatted("{} has a part outside its shape {}", what, shape_text(shape)));
    if (volume(box->shape) > 0) filled.push_back(box);
  }
  if (volume(shape) == 0) return;
  if (const auto fault = check_coverage(whole(shape), filled))
    throw CorruptionError(
        formatted("the parts of {} do not make a whole: {}", what, fault->to_string()));
}

std::vector<TensorId> drop_unreachable(Graph& graph) {
  Graph kept;
  std::vector<NodeId> new_nodes(graph.nodes.size(), kNoId);
  std::vector<TensorId> new_tensors(graph.tensors.size(), kNoId);
  std::vector<TensorId> former;
  const auto keep = [&](NodeId id) {
    if (new_nodes[id] != kNoId) return new_nodes[id];
    if (TensorId& tensor = graph.nodes[id].tensor; tensor != kNoId) {
      if (new_tensors[tensor] == kNoId) {
        new_tensors[tensor] = kept.add_tensor(std::move(graph.tensors[tensor]));
        former.push_back(tensor);
      }
      tensor = new_tensors[tensor];
    }
    return new_nodes[id] = kept.add(std::move(graph.nodes[id]));
  };
  for (NodeId id = keep(kRoot); id < kept.nodes.size(); ++id) {
    std::vector<Edge> edges = std::move(kept.nodes[id].children);
    for (Edge& edge : edges) edge.child = keep(edge.child);
    kept.nodes[id].children = std::move(edges);
  }
  graph = std::move(kept);
  return former;
}

}  // namespace torchcairn
