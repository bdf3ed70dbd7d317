#include "interop/open.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "interop/archives/archives.h"
#include "interop/hub/side_files.h"
#include "interop/joined_source.h"
#include "interop/safetensors/exposed.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "interop/tensorflow/tensorflow.h"
#include "restore/native_source.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// The shards of a torch.save index are opened one by one.
std::vector<Part> units_of(const Part& part) {
  if (part.format != Format::kTorch) return {part};
  std::vector<Part> shards;
  for (const Location& file : part.files) shards.push_back({part.format, {file}, {}, part.key});
  return shards;
}

std::shared_ptr<Source> open_unit(const Part& part, const OpenOptions& options) {
  if (part.format == Format::kSafetensors)
    return open_safetensors(part.files, part.index, options.ranks);
  const Location& first = part.files.at(0);
  if (part.format == Format::kTorchcairn) {
    auto source = std::make_shared<NativeSource>(first);
    if (source->summary().exposes_files) check_weights_not_replaced(first, source->files());
    return source;
  }
  if (part.format == Format::kTensorFlow) return open_tensorflow(first);
  const auto known = options.saved_files.find(first.path());
  return known != options.saved_files.end() ? known->second : open_archive(part, options.as_saved);
}

void check_shards(const Location& index, std::span<const OpenPart> shards) {
  std::set<std::string_view> names;
  for (const OpenPart& shard : shards) {
    for (const Edge& edge : shard.source->graph().vertices[kRoot].children) names.insert(edge.name);
  }
  const size_t count = safetensors::read_index(index).size();
  if (names.size() >= count) return;
  throw CorruptionError(formatted("{} lists {} tensors, but its shards have only {}",
                                  index.quoted(), count, names.size()));
}

}  // namespace

void open_saved_files(const Found& found, OpenOptions& options) {
  for (const Part& part : found.parts) {
    if (part.format != Format::kTorch) continue;
    for (const Part& unit : units_of(part))
      options.saved_files.emplace(unit.files[0].path(), open_unit(unit, options));
  }
}

std::shared_ptr<Source> open_found(const Location& location, Found found,
                                   const OpenOptions& options) {
  std::vector<OpenPart> opened;
  for (const Part& part : found.parts) {
    const size_t first = opened.size();
    for (const Part& unit : units_of(part)) opened.push_back({part.key, open_unit(unit, options)});
    if (part.index && part.format == Format::kTorch)
      check_shards(*part.index, std::span(opened).subspan(first));
  }
  if (opened.size() == 1 && !found.directory) return opened[0].source;
  return joined_source(location.path(), std::move(found), std::move(opened));
}

std::shared_ptr<Source> open_address(const Address& address, const std::vector<std::string>& wanted,
                                     const OpenOptions& options) {
  const Location location = locate(address).location;
  Found found = find_checkpoint(location, wanted);
  if (address.use != Use::kLooking) hub::check_lacks_no_adapter(found);
  return open_found(location, std::move(found), options);
}

Use use_of_restore(const LiveState& state) {
  return std::ranges::count(state.graph.vertices, VertexKind::kOptimizer, &Vertex::kind) > 0
             ? Use::kResuming
             : Use::kWeights;
}

Format format_of(const std::string& path) {
  return find_checkpoint(locate({path}).location).format();
}

bool has_checksums(const std::string& path) {
  return std::ranges::all_of(find_checkpoint(locate({path}).location).parts, [](const Part& part) {
    return std::ranges::all_of(
        part.files, [&](const Location& file) { return file_has_checksums(file, part.format); });
  });
}

}  // namespace torchcairn
