#include "manager/resume_point.h"

#include "base/text.h"
#include "format/names.h"

namespace torchcairn {

std::string ResumePoint::node_name() const {
  return formatted("{}{}.{}", position.recovery ? formatted("{}.", position.step) : "",
                   position.directory_name(), node_save);
}

std::optional<ResumePoint> ResumePoint::of_node_name(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '.');
  if (parts.size() < 2 || !is_save_id(parts.back())) return std::nullopt;
  ResumePoint point{Position::of_directory(parts[parts.size() - 2]).value_or(Position()),
                    std::string(parts.back())};
  point.position.step = parse_int(parts[0]).value_or(0);
  return point.node_name() == name ? std::optional(point) : std::nullopt;
}

Value ResumePoint::to_value() const {
  return Value::list({position.directory_name(), position.step, node_save});
}

ResumePoint ResumePoint::of_value(const Value& value) {
  const Value::List& parts = value.as_list();
  ResumePoint point{Position::of_directory(parts.at(0).as_string()).value_or(Position()),
                    parts.at(2).as_string()};
  point.position.step = parts.at(1).as_int();
  return point;
}

}  // namespace torchcairn
