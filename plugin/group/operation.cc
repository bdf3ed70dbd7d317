#include "group/operation.h"

#include <cstring>

#include "base/text.h"
#include "group/sides.h"

namespace torchcairn {

GroupOperation::GroupOperation(std::shared_ptr<Group> group, std::string topic, double timeout,
                               double silence) {
  if (!(timeout > 0))
    throw InvalidArgumentError(formatted("timeout must be above 0, not {}", timeout));
  if (group && group->size() > 1)
    channel_ = std::make_unique<Channel>(std::move(group), std::move(topic), timeout, silence);
}

void GroupOperation::set_topic(std::string topic) {
  if (channel_) channel_->set_topic(std::move(topic));
}

void GroupOperation::all(Round round, const std::function<void()>& work) {
  exchange<Value, Value>(round, {.offer = [&] {
                           work();
                           return Value();
                         }});
}

Value GroupOperation::from_first(Round round, const std::function<Value()>& work) {
  return exchange<Value, Value>(round, {.offer = [] { return Value(); }, .decide = work});
}

void GroupOperation::broadcast(MutableBytes data, int root) {
  if (!channel_ || channel_->broadcast(data, root)) return;
  Value held;
  const auto offer = [&] {
    return Value(
        std::string_view(reinterpret_cast<char*>(data.data()), rank() == root ? data.size() : 0));
  };
  const auto take = [&](int from, Value bytes) {
    if (from == root) held = std::move(bytes);
  };
  const auto received = exchange<Value, Value>(
      Round::kMore, {.offer = offer, .take = take, .decide = [&] { return held; }});
  std::memcpy(data.data(), received.as_string().data(),
              std::min(data.size(), received.as_string().size()));
}

std::optional<std::string> GroupOperation::broadcast_device(std::vector<std::string> devices) {
  return channel_->call(
      [devices = std::move(devices)](Group& group) { return group.broadcast_device(devices); });
}

void GroupOperation::finish() noexcept {
  if (channel_ && rank() == 0) withdraw_last_verdict(*channel_);
}

void GroupOperation::lead(Round round, const LeaderSteps& steps) {
  if (channel_) {
    lead_round(*channel_, round, steps);
  } else {
    steps.own();
    steps.decide();
  }
}

std::string GroupOperation::take_part(Round round, const std::function<std::string()>& offer) {
  return join_round(*channel_, round, offer);
}

}  // namespace torchcairn
