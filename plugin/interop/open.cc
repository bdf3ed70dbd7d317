#include "interop/open.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/native_source.h"
#include "interop/joined_source.h"
#include "interop/libtorch/libtorch.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "interop/tensorflow/tensorflow.h"
#include "storage/lfs_pointer.h"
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

std::shared_ptr<Source> open_unit(const Part& part, const OpenedInPython& in_python) {
  if (part.format == Format::kSafetensors) return open_safetensors(part.files, part.index);
  const Location& first = part.files.at(0);
  if (part.format == Format::kTorchcairn) return std::make_shared<NativeSource>(first);
  if (part.format == Format::kTensorFlow) return open_tensorflow(first);
  if (is_libtorch(part.format)) return open_libtorch(first);
  if (const auto known = in_python.find(first.path()); known != in_python.end())
    return known->second;
  throw UnsupportedError(
      formatted("{} is in the format {}, which only the Python package reads. Convert it with "
                "`torchcairn convert`",
                first.quoted(), quote(format_name(part.format))));
}

void check_shards(const Location& index, std::span<const OpenPart> shards) {
  std::set<std::string_view> names;
  for (const OpenPart& shard : shards) {
    for (const Edge& edge : shard.source->graph().nodes[kRoot].children) names.insert(edge.name);
  }
  const size_t count = safetensors::read_index(index).size();
  if (names.size() >= count) return;
  throw CorruptionError(formatted("{} lists {} tensors, but its shards have only {}",
                                  index.quoted(), count, names.size()));
}

}  // namespace

std::vector<Part> parts_for_python(const Found& found) {
  std::vector<Part> units;
  for (const Part& part : found.parts) {
    if (!needs_python(part.format)) continue;
    for (const Location& file : part.files) {
      if (file.stat().value_or(FileInfo()).size > 0) refuse_lfs_pointer(file, *file.open());
    }
    std::ranges::move(units_of(part), std::back_inserter(units));
  }
  return units;
}

std::shared_ptr<Source> open_found(const Location& location, Found found,
                                   const OpenedInPython& in_python) {
  if (in_python.empty()) parts_for_python(found);  // Python has left its failure for this call.
  std::vector<OpenPart> opened;
  for (const Part& part : found.parts) {
    const size_t first = opened.size();
    for (const Part& unit : units_of(part))
      opened.push_back({part.key, open_unit(unit, in_python)});
    if (part.index && part.format == Format::kTorch)
      check_shards(*part.index, std::span(opened).subspan(first));
  }
  if (opened.size() == 1 && !found.directory) return opened[0].source;
  return joined_source(location.path(), std::move(found), std::move(opened));
}

std::shared_ptr<Source> open_source(const std::string& path) {
  const Location location = locate({path}).location;
  return open_found(location, find_checkpoint(location));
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
