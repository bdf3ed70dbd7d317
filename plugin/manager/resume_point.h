#pragma once

#include "manager/history.h"

namespace torchcairn {

// A checkpoint that a run can continue from, in its main directory or on its nodes.
struct ResumePoint {
  Position position;
  std::string node_save{};  // The id of its save, if it is on the nodes.

  bool is_on_nodes() const { return !node_save.empty(); }
  // Its directory on a node: "120.<save id>", or "2.recovery-3-450.<save id>" after step 2.
  std::string node_name() const;
  static std::optional<ResumePoint> of_node_name(std::string_view name);

  Value to_value() const;
  static ResumePoint of_value(const Value& value);

  bool operator==(const ResumePoint&) const = default;
};

}  // namespace torchcairn
