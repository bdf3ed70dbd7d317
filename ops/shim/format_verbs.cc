#include "base/text.h"
#include "interop/pickle/chunked_source.h"
#include "interop/pickle/torch_export.h"
#include "shim/arguments.h"
#include "shim/verb.h"

namespace torchcairn::shim {
namespace {

Format to_format(const Value& name) {
  const bool is_text = name.kind() == Value::Kind::kString;
  if (const auto format = format_named(is_text ? name.as_string() : "")) return *format;
  throw InvalidArgumentError(formatted(
      "to: expected 'torchcairn', 'safetensors', 'torch' or 'tf', not {}", name.to_string()));
}

// The format and the full path of what Python has to unpickle. Anything else is for the next op to
// open, or to fail on together with the other ranks.
Reply find_pickle(const Call& call) {
  const std::string& path = call["path"].as_string();
  try {
    if (const Format format = format_of(path); needs_python(format))
      return {Value::list({format_name(format), Value::bytes(Location::resolve(path).path())})};
  } catch (const CheckpointError&) {
    return {};
  }
  return {};
}

// A chunk is [whole, origin, data, stored bytes, CRC, file], with its tensors as rows of the state.
Reply open_described(const Call& call) {
  LiveState& state = call.state().state;
  std::vector<Chunk> chunks;
  for (const Value& chunk : call["chunks"].as_list()) {
    const Value::List& row = chunk.as_list();
    const auto tensor = [&](size_t column) {
      return state.graph.nodes.at(row.at(column).as_int()).tensor;
    };
    Shape origin;
    for (const Value& number : row.at(1).as_list()) origin.push_back(number.as_int());
    chunks.push_back({tensor(0), std::move(origin), tensor(2), tensor(3),
                      static_cast<uint32_t>(row.at(4).as_int()), row.at(5).as_string()});
  }
  Omissions unreadable;
  for (const auto& [key, reason] : call["unreadable"].items()) unreadable[key] = reason.as_string();
  return {.handle = chunked_source(call["path"].as_string(), to_format(call["format"]),
                                   std::move(state), std::move(chunks), std::move(unreadable))};
}

ConvertOptions convert_options(const Call& call) {
  const LoadOptions load = load_options(call.arguments);
  ConvertOptions options{.to = to_format(call["to"]),
                         .select = load.select,
                         .make_array = tensor_factory("cpu"),
                         .io = load.io};
  if (const Value& dtype = call["dtype"]; !dtype.is_none()) {
    options.dtype = dtype_named(dtype.kind() == Value::Kind::kString ? dtype.as_string() : "");
    if (!options.dtype)
      throw InvalidArgumentError("dtype: " + dtype.to_string() + " is not a dtype");
  }
  if (const Value& size = call["shard_size"]; !size.is_none()) {
    if (size.kind() != Value::Kind::kInt || size.as_int() < 0)
      throw InvalidArgumentError("shard_size: expected a number of bytes, not " + size.to_string());
    options.shard_size = size.as_int();
  }
  return options;
}

Value report_value(const ConvertReport& report) {
  return Value::dict({{"tensor_count", report.tensor_count},
                      {"tensor_bytes", report.tensor_bytes},
                      {"left_out", Value::dict({report.left_out.begin(), report.left_out.end()})},
                      {"tied", Value::dict({report.tied.begin(), report.tied.end()})}});
}

Reply convert_checkpoint(const Call& call) {
  const ConvertOptions options = convert_options(call);
  return {report_value(convert(*latest_opener(call)(), call["destination"].as_string(), options))};
}

Reply start_export(const Call& call) {
  const ConvertOptions options = convert_options(call);
  const auto out = std::make_shared<TorchExport>(
      start_torch_export(*latest_opener(call)(), call["destination"].as_string(), options));
  Value::List tensors;
  for (size_t i = 0; i < out->offsets.size(); ++i) {
    const TensorSpec& spec = out->graph.tensors[i];
    tensors.push_back(Value::list({Value(dtype_name(spec.dtype)).with_type("torch.dtype"),
                                   Value::list_of(spec.shape), out->offsets[i]}));
  }
  return {.value = Value::dict({{"rows", to_rows(out->graph)},
                                {"tensors", Value::list(std::move(tensors))},
                                {"tensor_file", Value::bytes(out->tensor_file)},
                                {"file", Value::bytes(out->staging->file(0).path())},
                                {"report", report_value(out->report)}}),
          .handle = out};
}

Reply finish_export(const Call& call) {
  const std::unique_ptr<Staging> staging = std::move(call.subject_as<TorchExport>().staging);
  if (call["written"].as_bool()) staging->publish();
  return {};
}

}  // namespace

SourceOpener opener(const Call& call) {
  if (const auto* opened = std::any_cast<std::shared_ptr<Source>>(&call.subject))
    return [source = *opened] { return source; };
  return opener_for(call["path"].as_string());
}

SourceOpener latest_opener(const Call& call) {
  return call.subject.has_value() ? opener(call) : latest_opener_for(call["path"].as_string());
}

std::vector<Verb> format_verbs() {
  return {{"_find_pickle", find_pickle},
          {"_open_described", open_described},
          {"_convert", convert_checkpoint},
          {"_start_export", start_export},
          {"_finish_export", finish_export}};
}

}  // namespace torchcairn::shim
