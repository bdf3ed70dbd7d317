#include "cli/json.h"

#include <cmath>

#include "cli/terminal.h"

namespace torchcairn::cli {
namespace {

Json json_of_number(double number) {
  if (std::isnan(number)) return "NaN";
  if (std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
  return number;
}

Json json_of_list(const Value& value) {
  const Value::List& list = value.as_list();
  if (value.is_dict()) {
    Json::object_t object;
    for (size_t i = 0; i + 1 < list.size(); i += 2) {
      const Json name = json_of(list[i]);
      object.emplace_back(name.is_string() ? name.get<std::string>() : list[i].to_string(),
                          json_of(list[i + 1]));
    }
    return object;
  }
  const std::string& type = value.type();
  if (!type.empty() && type != "tuple" && type != "torch.Size") return value.to_string();
  Json::array_t array;
  for (const Value& item : list) array.push_back(json_of(item));
  return array;
}

}  // namespace

Json json_of(const Value& value) {
  switch (value.kind()) {
    case Value::Kind::kNone:
      return nullptr;
    case Value::Kind::kBool:
      return value.as_bool();
    case Value::Kind::kInt:
      return value.as_int();
    case Value::Kind::kDouble:
      return json_of_number(value.as_double());
    case Value::Kind::kString:
      return value.type().empty() ? value.as_string() : value.to_string();
    case Value::Kind::kList:
      break;
  }
  return json_of_list(value);
}

Json error_json(const CheckpointError& error) {
  return {{"kind", error.class_name()}, {"message", error.message()}};
}

Json summary_json(const Summary& summary) {
  const StepRecord record = summary.record.value_or(StepRecord());
  const DeltaSummary delta = summary.delta.value_or(DeltaSummary());
  return {{"time", summary.time > 0 ? json_of(summary.time) : Json()},
          {"tensor_count", summary.tensor_count},
          {"tensor_bytes", summary.tensor_bytes},
          {"stored_bytes", summary.stored_bytes()},
          {"base", summary.needs_base() ? Json(delta.base_name) : Json()},
          {"changed", summary.delta ? Json(delta.share_changed()) : Json()},
          {"world_size", summary.world_size},
          {"metrics", json_of(Value::dict({record.metrics.begin(), record.metrics.end()}))},
          {"resumed_from", or_null(record.resumed_from)},
          {"metadata", json_of(summary.metadata)}};
}

void print_json(const Json& json) {
  print(json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n");
}

}  // namespace torchcairn::cli
