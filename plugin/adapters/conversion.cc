#include "torchcairn/conversion.h"

#include "adapters/key_options.h"
#include "adapters/tensors.h"
#include "base/log.h"
#include "base/text.h"
#include "interop/convert/input.h"

namespace torchcairn {
namespace {

ConvertReport convert_step(const std::string& source, const std::string& destination,
                           const ConvertOptions& options, ConvertRequest request) {
  request.keys = key_choice_in(options);
  request.dtype = options.dtype;
  request.shard_size = options.shard_size;
  request.make_array = tensor_factory("cpu");
  request.io = options.io;
  const Use use = request.for_inference ? Use::kWeights : Use::kLooking;
  const Location location = locate({source, options.step, use}).location;
  Found found = find_checkpoint(
      location, request.for_inference ? std::vector<std::string>() : options.select);
  const std::shared_ptr<Source> opened =
      open_to_convert(location, std::move(found), request, {.ranks = options.ranks});
  ConvertReport report = convert(*opened, destination, request);
  std::vector<std::string> lacking;
  for (const auto& [key, reason] : report.left_out)
    lacking.push_back(formatted("{} ({})", quote(key), reason));
  if (!lacking.empty())
    log_warning(formatted("{} lacks {}", quote(destination), join_first(lacking, 10)));
  return report;
}

}  // namespace

ConvertReport convert(const std::string& source, const std::string& destination,
                      const std::string& to, const ConvertOptions& options) {
  const std::optional<Format> format = format_named(to);
  if (!format) {
    throw InvalidArgumentError(R"(convert writes "torchcairn", "safetensors" or "tf", not )" +
                               quote(to));
  }
  return convert_step(source, destination, options, {.to = *format});
}

ConvertReport export_weights(const std::string& source, const std::string& destination,
                             const ConvertOptions& options) {
  return convert_step(source, destination, options,
                      {.to = Format::kSafetensors, .for_inference = true});
}

}  // namespace torchcairn
