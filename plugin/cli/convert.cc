#include "interop/convert/convert.h"

#include "analysis/average.h"
#include "base/dtype.h"
#include "base/text.h"
#include "cli/casting_array.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/python.h"
#include "cli/terminal.h"
#include "interop/convert/input.h"

namespace torchcairn::cli {
namespace {

// What the trainer that has saved a step would have written of it.
constexpr std::string_view kForLibrary = "library";

ConvertRequest options_of(const ConvertArguments& arguments, const Common& common) {
  ConvertRequest options{.keys = key_choice(common),
                         .for_inference = arguments.kind == Purpose::kExport,
                         .io = common.io};
  const std::optional<Format> format =
      arguments.to == kForLibrary ? Format::kTorch : format_named(arguments.to);
  if (!format || format == Format::kDistributed || *format >= Format::kNumpy) {
    throw InvalidArgumentError("--to takes torchcairn, safetensors, torch, tf or library, not " +
                               quote(arguments.to));
  }
  if (arguments.to == kForLibrary &&
      (arguments.kind != Purpose::kCopy || arguments.dtype || !common.select.empty() ||
       !options.keys.exclude.empty() || !options.keys.rename.empty()))
    throw InvalidArgumentError("--to library converts one whole step, as it is");
  options.to = *format;
  options.shard_size = arguments.shard_size.value_or(options.shard_size);
  if (arguments.dtype) {
    options.dtype = dtype_named(*arguments.dtype);
    if (!options.dtype || !is_floating(*options.dtype)) {
      throw InvalidArgumentError("--dtype takes a floating-point type such as bfloat16, not " +
                                 quote(*arguments.dtype));
    }
  }
  return options;
}

ConvertReport convert_here(const ConvertSources& sources, const std::string& destination,
                           ConvertRequest options) {
  std::vector<std::shared_ptr<Source>> opened;
  for (const std::string& path : sources.paths) {
    const Location location = Location::resolve(path);
    opened.push_back(open_to_convert(location, find_checkpoint(location, sources.wanted), options,
                                     {.ranks = sources.ranks}));
  }
  const auto source =
      sources.weights ? average_source(opened, *sources.weights, options) : opened.at(0);
  ProgressBar bar(sources.weights ? "averaging" : "converting");
  options.io = bar.follow(options.io);
  options.make_array = [](DType dtype, const Shape& shape, Destination, const Array*,
                          const MemoryOrder&) {
    return std::make_shared<CastingArray>(dtype, shape);
  };
  return torchcairn::convert(*source, destination, options);
}

}  // namespace

ExitCode convert(const ConvertArguments& arguments, const Common& common) {
  const ConvertRequest options = options_of(arguments, common);
  std::vector<std::string> paths = arguments.sources;
  std::string destination = arguments.destination;
  ConvertSources sources{.paths = {}, .wanted = common.select, .ranks = arguments.ranks};
  if (arguments.kind == Purpose::kAverage) {
    destination = std::move(paths.back());
    paths.pop_back();
    sources.weights = arguments.weights;
    for (const Address& address : addresses_of(paths, common.steps))
      sources.paths.push_back(checkpoint_at(address));
  } else {
    Address address = only_address(paths.at(0), common);
    if (options.for_inference) address.use = Use::kWeights;
    sources.paths = {checkpoint_at(address)};
  }
  destination = Location::resolve(destination).path();
  const ConvertReport report =
      options.to == Format::kTorch
          ? convert_in_python(sources, destination, options, arguments.to == kForLibrary)
          : convert_here(sources, destination, options);
  if (common.json) {
    print_json({{"source", sources.weights ? Json(sources.paths) : Json(sources.paths[0])},
                {"destination", destination},
                {"format", arguments.to},
                {"tensor_count", report.tensor_count},
                {"tensor_bytes", report.tensor_bytes},
                {"left_out", report.left_out},
                {"tied", report.tied}});
    return ExitCode::kSuccess;
  }
  Table notes("lll");
  for (const auto& [key, reason] : report.left_out) notes.add({"left out", key, reason});
  for (const auto& [key, holder] : report.tied) notes.add({"tied", key, "stored as " + holder});
  print(notes.to_string() + formatted("Wrote {} ({}) to {}\n",
                                      count_text(report.tensor_count, "tensor"),
                                      size_text(report.tensor_bytes), quote(destination)));
  return ExitCode::kSuccess;
}

}  // namespace torchcairn::cli
