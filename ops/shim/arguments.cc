#include "shim/arguments.h"

#include "adapters/tensors.h"
#include "base/text.h"
#include "torchcairn/distributed.h"
#include "torchcairn/errors.h"

namespace torchcairn::shim {
namespace {

void convert(const Value& value, Value& out) { out = value; }
void convert(const Value& value, bool& out) { out = value.as_bool(); }
void convert(const Value& value, double& out) { out = value.as_double(); }
void convert(const Value& value, std::string& out) { out = value.as_string(); }
void convert(const Value& value, std::shared_ptr<Group>& out) {
  out = process_group(value.as_string());
}

template <std::integral Int>
void convert(const Value& value, Int& out) {
  if (!std::in_range<Int>(value.as_int()))
    throw MismatchError(formatted("{} is out of range", value.as_int()));
  out = static_cast<Int>(value.as_int());
}

void convert(const Value& value, DType& out) {
  const std::optional<DType> dtype = dtype_named(value.as_string());
  if (!dtype) throw MismatchError(value.to_string() + " is not a dtype");
  out = *dtype;
}

void convert(const Value& value, MetricMode& out) {
  if (value != Value("min") && value != Value("max"))
    throw MismatchError("expected 'min' or 'max', not " + value.to_string());
  out = value == Value("min") ? MetricMode::kMin : MetricMode::kMax;
}

void convert(const Value& value, Asset& out) {
  out = {value["contents"].as_string(), value["path"].as_string(), value["is_json"].as_bool()};
}

template <typename T>
void convert(const Value& value, std::optional<T>& out) {
  convert(value, out.emplace());
}

template <typename T>
void convert(const Value& value, std::vector<T>& out) {
  for (const Value& item : value.as_list()) convert(item, out.emplace_back());
}

template <typename T>
void convert(const Value& value, std::map<std::string, T>& out) {
  for (const auto& [name, item] : value.items()) convert(item, out[name]);
}

void take(const Value& arguments, std::string_view name, auto& option) {
  const Value* value = arguments.find(name);
  try {
    if (value != nullptr && !value->is_none()) convert(*value, option);
  } catch (const MismatchError& error) {
    throw InvalidArgumentError(formatted("{}: {}", name, error.message()));
  }
}

template <typename T>
Value to_dict(const std::map<std::string, T>& map) {
  return Value::dict({map.begin(), map.end()});
}

}  // namespace

std::vector<std::string> to_strings(const Value& list) {
  std::vector<std::string> strings;
  for (const Value& item : list.as_list()) strings.push_back(item.as_string());
  return strings;
}

Metrics to_metrics(const Value& metrics) {
  Metrics converted;
  convert(metrics, converted);
  return converted;
}

IoOptions io_options(const Value& arguments) {
  IoOptions options;
  take(arguments, "memory_budget", options.memory_budget);
  take(arguments, "threads", options.threads);
  return options;
}

SaveOptions save_options(const Value& arguments) {
  SaveOptions options{.io = io_options(arguments)};
  take(arguments, "metadata", options.metadata);
  take(arguments, "assets", options.assets);
  take(arguments, "store_as", options.store_as);
  take(arguments, "inference", options.inference);
  take(arguments, "group", options.group);
  take(arguments, "timeout", options.timeout);
  take(arguments, "check_replicas", options.check_replicas);
  take(arguments, "overlap", options.overlap);
  return options;
}

LoadOptions load_options(const Value& arguments) {
  LoadOptions options{.io = io_options(arguments)};
  take(arguments, "select", options.select);
  take(arguments, "device", options.device);
  return options;
}

RestoreRequest restore_request(const Value& arguments) {
  RestoreRequest request{.options = {.io = io_options(arguments)}};
  RestoreOptions& options = request.options;
  take(arguments, "strict", options.strict);
  take(arguments, "select", options.select);
  take(arguments, "rename", options.rename);
  take(arguments, "cast", options.cast);
  take(arguments, "device", options.device);
  take(arguments, "group", options.group);
  take(arguments, "timeout", options.timeout);
  take(arguments, "broadcast", options.broadcast);
  take(arguments, "rank", request.rank);
  take(arguments, "world_size", request.world_size);
  take(arguments, "by_name", request.by_name);
  request.make_array = tensor_factory(options.device);
  return request;
}

ManagerOptions manager_options(const Value& arguments) {
  ManagerOptions options{.save = save_options(arguments)};
  take(arguments, "keep_last", options.keep_last);
  take(arguments, "keep_period", options.keep_period);
  take(arguments, "keep_best", options.keep_best);
  take(arguments, "metric", options.metric);
  take(arguments, "mode", options.mode);
  take(arguments, "every_steps", options.every_steps);
  take(arguments, "every_seconds", options.every_seconds);
  take(arguments, "save_on_sigterm", options.save_on_sigterm);
  take(arguments, "save_on_signals", options.save_on_signals);
  take(arguments, "resume", options.resume);
  take(arguments, "overwrite", options.overwrite);
  take(arguments, "read_only", options.read_only);
  take(arguments, "background", options.background);
  take(arguments, "reuse", options.reuse);
  return options;
}

Value to_value(const std::optional<Recovery>& recovery) {
  return recovery ? Value::tuple({recovery->epoch, recovery->batch}) : Value();
}

Value to_value(const Status& status) {
  return Value::dict({{"restored", Value::list_of(status.restored)},
                      {"missing", Value::list_of(status.missing)},
                      {"unused", Value::list_of(status.unused)},
                      {"mismatched", Value::list_of(status.mismatched)},
                      {"pending", Value::list_of(status.pending)},
                      {"cast", Value::list_of(status.cast)},
                      {"reasons", to_dict(status.reasons)},
                      {"table", status.to_string()}});
}

Value to_value(const CheckpointInfo& info) {
  const auto dtype = [](DType type) { return Value(dtype_name(type)).with_type("torch.dtype"); };
  Value::Items tensors;
  for (const auto& [key, tensor] : info.tensors) {
    tensors.emplace_back(
        key,
        Value::list({dtype(tensor.dtype), Value::list_of(tensor.shape).with_type("tuple"),
                     dtype(tensor.stored_dtype), tensor.layout.empty() ? Value() : tensor.layout,
                     to_value(tensor.tied_to)}));
  }
  return Value::dict({{"tensors", Value::dict(std::move(tensors))},
                      {"values", to_dict(info.values)},
                      {"assets", to_dict(info.assets)},
                      {"metadata", info.metadata},
                      {"time", info.time},
                      {"tensor_bytes", info.tensor_bytes},
                      {"world_size", info.world_size},
                      {"producer", info.producer},
                      {"inference", to_value(info.inference)},
                      {"step", to_value(info.step)},
                      {"metrics", to_dict(info.metrics)},
                      {"recovery", to_value(info.recovery)},
                      {"resumed_from", to_value(info.resumed_from)}});
}

}  // namespace torchcairn::shim
