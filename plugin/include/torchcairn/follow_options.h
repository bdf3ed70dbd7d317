#pragma once

#include "torchcairn/info.h"
#include "torchcairn/options.h"

namespace torchcairn {

// What was saved with the weights that a follower serves. Copies are cheap, and stay as they are.
class TORCHCAIRN_API ServedStep {
 public:
  int64_t step() const;
  const std::string& path() const;
  const Value& metadata() const;
  const Metrics& metrics() const;
  // The size of each asset, by name.
  const std::map<std::string, uint64_t>& assets() const;
  // Assets are read with the weights, as far as they fit into the memory budget. Any other is read
  // by this call, which throws if the step has been pruned by then.
  std::string asset(const std::string& name) const;

  // For the library's own use.
  struct Contents;
  explicit ServedStep(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}
  const Contents& contents() const { return *contents_; }

 private:
  std::shared_ptr<const Contents> contents_;
};

struct FollowOptions {
  std::string step = "latest";  // Or "best".
  // How often to look for a new step. Without it, only refresh() looks.
  std::optional<double> poll_seconds = 1;
  std::optional<std::string> select{};  // The key of the weights, if not those for inference.
  // The options for keys speak of keys within the weights.
  std::vector<std::string> exclude{};
  std::map<std::string, std::string> rename{};
  bool cast = false;
  std::string device = "cpu";  // For a model that is made on the meta device.
  IoOptions io{};
  bool eval = true;  // Puts the model in evaluation mode. Without it, the mode stays as it is.
  // Called after each switch, on the thread that has made it. The first call may come before the
  // constructor returns. What it throws is logged, and becomes last_error().
  std::function<void(const ServedStep&)> on_switch{};
  // The ranks that each serve a part of the model. They switch together, and only in refresh().
  std::shared_ptr<Group> group{};
  double timeout = kDefaultTimeout;
};

}  // namespace torchcairn
