#include "interop/convert/convert.h"

#include "base/dtype.h"
#include "base/text.h"
#include "cli/casting_array.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/python.h"
#include "cli/terminal.h"

namespace torchcairn::cli {
namespace {

ConvertOptions options_of(const ConvertArguments& arguments, const Common& common) {
  ConvertOptions options{.select = common.select, .io = common.io};
  const std::optional<Format> format = format_named(arguments.to);
  if (!format || format == Format::kDistributed) {
    throw InvalidArgumentError("--to takes torchcairn, safetensors, torch or tf, not " +
                               quote(arguments.to));
  }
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

ConvertReport convert_here(const std::string& path, const std::string& destination,
                           ConvertOptions options) {
  const std::shared_ptr<Source> source = open_source(path);
  source->hold();  // A live run may prune it meanwhile.
  ProgressBar bar("converting", 0);
  options.io = bar.follow(options.io);
  options.on_start = [&](uint64_t total) { bar.restart(total); };
  options.make_array = [](DType dtype, const Shape& shape, Destination, const Array*,
                          const MemoryOrder&) {
    return std::make_shared<CastingArray>(dtype, shape);
  };
  return torchcairn::convert(*source, destination, options);
}

}  // namespace

ExitCode convert(const ConvertArguments& arguments, const Common& common) {
  const ConvertOptions options = options_of(arguments, common);
  const std::string source = checkpoint_at(arguments.source);
  const std::string destination = Location::resolve(arguments.destination).path();
  const ConvertReport report = needs_python(format_of(source)) || needs_python(options.to)
                                   ? convert_in_python(source, destination, options)
                                   : convert_here(source, destination, options);
  if (common.json) {
    print_json({{"source", source},
                {"destination", destination},
                {"format", format_name(options.to)},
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
