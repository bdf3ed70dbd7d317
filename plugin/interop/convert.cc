#include "interop/convert.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/save.h"
#include "format/names.h"
#include "interop/conversion.h"
#include "interop/safetensors.h"
#include "interop/staging.h"
#include "interop/tensorflow.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

class CopiedRecord final : public StepRecorder {
 public:
  explicit CopiedRecord(StepRecord record) : record_(std::move(record)) {}
  StepRecord make_record(const std::string& /*save_id*/) override { return record_; }

 private:
  StepRecord record_;
};

void write_native(Conversion& conversion, const Location& directory) {
  check_vacant(directory / kManifestName);
  Source& source = conversion.source();
  const Summary& summary = source.summary();
  SaveRequest request{directory.path(),
                      [&] { return conversion.state(); },
                      {.metadata = summary.metadata, .io = conversion.io()}};
  for (const AssetFile& asset : source.assets())
    request.options.assets[asset.name] = {source.read_asset(asset), {}, asset.is_json};
  if (summary.record) request.recorder = std::make_shared<CopiedRecord>(*summary.record);
  const auto is_for_inference = [&](const Conversion::Leaf& leaf) {
    return is_under(leaf.key, *summary.inference);
  };
  if (summary.inference && std::ranges::any_of(conversion.leaves(), is_for_inference))
    request.options.inference = summary.inference;
  conversion.start(all_tensors(conversion));
  save_now(std::move(request));
}

void refuse_misleading_name(const Location& destination) {
  const std::string name = destination.name();
  const bool is_torch = name.ends_with(".pt") || name.ends_with(".pth");
  if (!is_torch && !name.ends_with(kSafetensorsSuffix)) return;
  const std::string_view meant = format_name(is_torch ? Format::kTorch : Format::kSafetensors);
  throw InvalidArgumentError(
      formatted("{} would be a directory in torchcairn's format. Pass to='{}' (--to {}), or choose "
                "another name",
                quote(name), meant, meant));
}

}  // namespace

ConvertReport convert(Source& source, const std::string& destination,
                      const ConvertOptions& options) {
  if (options.to == Format::kDistributed) {
    throw UnsupportedError(
        "torchcairn does not write torch.distributed.checkpoint directories. Convert to 'torch', "
        "which torch.distributed.checkpoint.format_utils takes from there");
  }
  if (needs_python(options.to))
    throw UnsupportedError("only the Python package writes torch.save files");
  const Location location = Location::resolve(destination);
  if (options.to == Format::kTorchcairn) refuse_misleading_name(location);
  Conversion conversion(source, options);
  if (options.to == Format::kTorchcairn) write_native(conversion, location);
  if (options.to == Format::kSafetensors) write_safetensors(conversion, location);
  if (options.to == Format::kTensorFlow) write_tensorflow(conversion, location);
  return std::move(conversion.report);
}

}  // namespace torchcairn
