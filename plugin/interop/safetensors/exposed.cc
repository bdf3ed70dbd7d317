#include "interop/safetensors/exposed.h"

#include <deque>

#include "interop/safetensors/safetensors.h"
#include "layout/box.h"
#include "restore/library_files.h"

namespace torchcairn {
namespace {

constexpr int64_t kElementsAtEachEnd = 256;

// By each tensor's name: its dtype and shape, and the bytes at its two ends.
std::map<std::string, std::string> ends_of_tensors(const Location& file) {
  const std::shared_ptr<Source> source = open_safetensors({file}, {}, {});
  std::map<std::string, std::string> ends;
  std::deque<HostArray> arrays;
  std::vector<ReadRequest> requests;
  for (const KeyEntry& entry : walk_keys(source->graph())) {
    const TensorId tensor = source->graph().vertices[entry.vertex].tensor;
    if (tensor == kNoId) continue;
    const TensorSpec& spec = source->graph().tensors[tensor];
    auto& [key, bytes] = *ends.emplace(entry.key, spec.to_string()).first;
    if (volume(spec.shape) == 0) continue;
    Box first = whole(Shape(spec.shape.size(), 1));
    if (!spec.shape.empty()) first.shape.back() = std::min(spec.shape.back(), kElementsAtEachEnd);
    const Box last = translate(first, first.shape, spec.shape);
    const size_t size = volume(first.shape) * element_size(spec.dtype);
    bytes.insert(0, 2 * size, '\0');
    auto* place = reinterpret_cast<std::byte*>(bytes.data());
    for (const Box& box : {first, last}) {
      Array& array = arrays.emplace_back(std::exchange(place, place + size), spec.dtype, box.shape);
      requests.push_back({tensor, key, &array, {{box, first.origin}}});
    }
  }
  source->read(requests, {});
  return ends;
}

// A damaged file is no rival. Damage to the original is reported when that is read.
bool hold_other_weights(const Location& exposed, const Location& original) {
  try {
    return ends_of_tensors(exposed) != ends_of_tensors(original);
  } catch (const FormatError&) {
    return false;
  } catch (const CorruptionError&) {
    return false;
  }
}

}  // namespace

void check_weights_not_replaced(const Location& checkpoint, const std::vector<DataFile>& files) {
  if (checkpoint.is_on_object_store()) return;
  for (const DataFile& file : files) {
    if (file.exposed_as.empty() || file.is_torch_file()) continue;
    const std::optional<FileInfo> exposed = (checkpoint / file.exposed_as).stat();
    const std::optional<FileInfo> original = (checkpoint / file.name).stat();
    if (exposed && original && exposed->modified > original->modified &&
        hold_other_weights(checkpoint / file.exposed_as, checkpoint / file.name))
      refuse_changed_file(checkpoint, file.exposed_as);
  }
}

}  // namespace torchcairn
