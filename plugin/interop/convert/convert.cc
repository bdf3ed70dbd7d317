#include "interop/convert/convert.h"

#include "base/language.h"
#include "base/text.h"
#include "format/names.h"
#include "interop/convert/staging.h"
#include "interop/runs/rewrite.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "interop/tensorflow/tensorflow.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::unique_ptr<FormatWriter> writer_for(Format format, Conversion& conversion) {
  if (format == Format::kSafetensors) return safetensors_writer(conversion);
  if (format == Format::kTensorFlow) return tensorflow_writer(conversion);
  return native_writer(conversion);
}

bool is_named_like_torch(const Location& file) {
  return file.name().ends_with(".pt") || file.name().ends_with(".pth");
}

void refuse_misleading_name(const Location& destination) {
  const std::string name = destination.name();
  const bool is_torch = is_named_like_torch(destination);
  if (!is_torch && !name.ends_with(safetensors::kSuffix)) return;
  const std::string_view meant = format_name(is_torch ? Format::kTorch : Format::kSafetensors);
  throw InvalidArgumentError(
      formatted("{0} would be a directory in torchcairn's format. Pass {1}, or "
                "choose another name",
                quote(name), spelt(formatted("to='{0}' (--to {0})", meant), literal_text(meant))));
}

// The copy keeps what each rank had, and the files at the top that a trainer resumes from.
ConvertReport copy_as_it_is(NativeSource& source, const Location& destination,
                            const IoOptions& io) {
  check_vacant(destination / kManifestName);
  if (io.expect) io.expect(source.summary().tensor_bytes);
  const Summary summary = rewrite(source, {.destination = destination, .io = io});
  return {summary.tensor_count, summary.tensor_bytes, source.omissions()};
}

}  // namespace

ConvertReport convert(Source& source, const std::string& destination,
                      const ConvertRequest& options) {
  if (options.to == Format::kDistributed) {
    throw UnsupportedError(
        "torchcairn does not write torch.distributed.checkpoint directories. Convert to 'torch', "
        "which torch.distributed.checkpoint.format_utils takes from there");
  }
  if (options.to == Format::kDeepSpeed || options.to == Format::kSliced) {
    throw UnsupportedError(
        formatted("torchcairn does not write the files of {}. Restore into the live state instead",
                  format_name(options.to)));
  }
  if (options.to == Format::kNumpy) throw UnsupportedError("torchcairn does not write .npz files");
  if (is_libtorch(options.to)) {
    throw UnsupportedError(
        "torchcairn does not write TorchScript or .pt2 archives, which need a model's code. "
        "Restore into the model, and save that with its own library");
  }
  if (options.to == Format::kTorch)
    throw UnsupportedError("only the Python package writes torch.save files");
  const Location location = limited_to(Location::resolve(destination), options.audience);
  if (options.to == Format::kTorchcairn) refuse_misleading_name(location);
  if (options.for_inference && is_named_like_torch(location)) {
    throw InvalidArgumentError(formatted(
        "{} would be a directory of safetensors files. Choose another name, or convert to 'torch'",
        quote(location.name())));
  }
  check_options(options);
  auto* const native = dynamic_cast<NativeSource*>(&source);
  if (native != nullptr && options.to == Format::kTorchcairn && options.keys.empty() &&
      !options.dtype)
    return copy_as_it_is(*native, location, options.io);
  Conversion conversion(source, options);
  writer_for(options.to, conversion)->write(location);
  return std::move(conversion.report);
}

}  // namespace torchcairn
