#pragma once

#include "torchcairn/options.h"

namespace torchcairn {

struct FollowOptions {
  std::string step = "latest";  // Or "best".
  // How often to look for a new step. Without it, only refresh() looks.
  std::optional<double> poll_seconds = 1;
  std::optional<std::string> select{};  // The key of the weights, if not those for inference.
  // These speak of keys within the weights.
  std::vector<std::string> exclude{};
  std::map<std::string, std::string> rename{};
  bool cast = false;
  std::string device = "cpu";  // For a model that is made on the meta device.
  IoOptions io{};
};

}  // namespace torchcairn
