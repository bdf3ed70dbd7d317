#include "interop/convert/torch_export.h"

#include "base/text.h"
#include "interop/convert/conversion.h"
#include "torchcairn/errors.h"

namespace torchcairn {

TorchExport start_torch_export(Source& source, const std::string& destination,
                               const ConvertRequest& options) {
  const Location file = limited_to(Location::resolve(destination), options.audience);
  if (!file.path().starts_with('/'))
    throw UnsupportedError(
        formatted("torch.save cannot write {}. Use a local path", file.quoted()));
  Conversion conversion(source, options);
  conversion.leave_out_metadata();
  conversion.leave_out_record();
  conversion.leave_out_assets();

  TorchExport out{.graph = conversion.state().graph};
  // torch.load(weights_only=True) cannot make these, so they become dicts and lists.
  for (Vertex& vertex : out.graph.vertices) {
    if (vertex.type_name.starts_with("namedtuple ") || vertex.type_name == "collections.deque")
      vertex.type_name.clear();
  }
  out.staging = std::make_unique<Staging>(file.directory(), std::vector{file.name()});
  write_file(out.staging->file(0), "");  // Python fills it, and keeps its permissions.
  const Location scratch = out.staging->scratch_file();
  out.tensor_file = scratch.path();

  const std::vector<TensorId> tensors = all_tensors(conversion);
  conversion.start(tensors);
  const std::string padding(aligned_size(1), '\0');
  stream_to(scratch, Workload::plan(conversion.io(), {}), [&](SliceStream& stream) {
    uint64_t offset = 0;
    for (const TensorId tensor : tensors) {
      const uint64_t size = conversion.spec(tensor).stored_bytes();
      out.offsets.push_back(offset);
      offset += aligned_size(size);
      conversion.write(tensor, stream);
      stream.add(bytes_of(padding).first(aligned_size(size) - size));
    }
  });
  out.report = std::move(conversion.report);
  return out;
}

}  // namespace torchcairn
