#include "interop/joined_source.h"

#include <algorithm>

#include "base/text.h"
#include "interop/hub/side_files.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class JoinedSource final : public Source {
 public:
  JoinedSource(std::string path, Found found, std::vector<OpenPart> parts)
      : path_(std::move(path)), found_(std::move(found)), parts_(std::move(parts)) {
    if (!parts_.empty()) summary_ = parts_[0].source->summary();
    if (parts_.empty() || !parts_[0].key.empty()) graph_.add({.kind = VertexKind::kDict});
    for (const OpenPart& part : parts_) add(part);
    if (parts_.size() > 1) check_keys_differ(graph_, walk_keys(graph_));
    count_tensors(graph_, summary_);
  }

  std::string path() const override { return path_; }
  const Summary& summary() const override { return summary_; }
  const Graph& graph() override { return graph_; }

  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    const auto by_part = std::make_shared<std::vector<std::vector<ReadRequest>>>(parts_.size());
    for (ReadRequest request : requests) {
      const auto after = std::ranges::upper_bound(first_tensors_, request.tensor);
      request.tensor -= *std::prev(after);
      (*by_part)[after - first_tensors_.begin() - 1].push_back(std::move(request));
    }
    std::vector<Reading> readings;
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (!(*by_part)[i].empty())
        readings.push_back(parts_[i].source->prepare((*by_part)[i], options));
    }
    return [by_part, readings = std::move(readings)] {
      for (const Reading& reading : readings) reading();
    };
  }

  Omissions omissions() override {
    Omissions all = gather([](Source& source) { return source.omissions(); });
    all.insert(side_files().left_out.begin(), side_files().left_out.end());
    return all;
  }

  Omissions stand_ins() const override {
    return gather([](const Source& source) { return source.stand_ins(); });
  }

  void check_shapes_known() const override {
    for (const OpenPart& part : parts_) part.source->check_shapes_known();
  }

  std::vector<AssetFile> assets() override { return side_files().assets; }

  Location asset_file(const AssetFile& asset) override {
    return found_.directory ? *found_.directory / asset.name : Source::asset_file(asset);
  }

 private:
  void add(const OpenPart& part) {
    const Graph& own = part.source->graph();
    const auto first_vertex = static_cast<VertexId>(graph_.vertices.size());
    first_tensors_.push_back(static_cast<TensorId>(graph_.tensors.size()));
    graph_.tensors.insert(graph_.tensors.end(), own.tensors.begin(), own.tensors.end());
    for (Vertex vertex : own.vertices) {
      for (Edge& edge : vertex.children) edge.child += first_vertex;
      if (vertex.tensor != kNoId) vertex.tensor += first_tensors_.back();
      graph_.add(std::move(vertex));
    }
    const auto [top, is_new] = tops_.emplace(part.key, first_vertex);
    if (is_new && !part.key.empty()) graph_.link(kRoot, part.key, first_vertex);
    if (is_new) return;
    if (!graph_.vertices[first_vertex].is_mapping() || !graph_.vertices[top->second].is_mapping())
      throw CorruptionError(quote(part.source->path()) + " is a shard, but not all are dicts");
    for (Edge& edge : std::exchange(graph_.vertices[first_vertex].children, {}))
      graph_.vertices[top->second].children.push_back(std::move(edge));
  }

  Omissions gather(const std::function<Omissions(Source&)>& of_part) const {
    Omissions all;
    for (const OpenPart& part : parts_) {
      for (auto& [key, reason] : of_part(*part.source)) all[join_keys(part.key, key)] = reason;
    }
    return all;
  }

  // Listed once, so that a conversion into a folder of its source does not meet its own files.
  const hub::SideFiles& side_files() {
    if (!side_files_) side_files_ = hub::side_files_of(found_);
    return *side_files_;
  }

  std::string path_;
  Found found_;
  std::vector<OpenPart> parts_;
  std::vector<TensorId> first_tensors_;   // Of each part.
  std::map<std::string, VertexId> tops_;  // By key.
  Summary summary_;
  Graph graph_;
  std::optional<hub::SideFiles> side_files_;
};

}  // namespace

std::shared_ptr<Source> joined_source(std::string path, Found found, std::vector<OpenPart> parts) {
  return std::make_shared<JoinedSource>(std::move(path), std::move(found), std::move(parts));
}

}  // namespace torchcairn
