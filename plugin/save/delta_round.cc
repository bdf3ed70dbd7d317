#include "save/delta_round.h"

#include <algorithm>

#include "format/deltas.h"

namespace torchcairn {
namespace {

// Otherwise an anchor could double, for state that no follower wants.
bool is_worth_carrying(const EncodedPiece& piece) {
  constexpr uint64_t kInManifest = 16;
  return is_small_beside(piece.bytes() + kInManifest, piece.slice->bytes());
}

}  // namespace

DeltaOrders agree_on_delta(GroupOperation& operation, SaveTarget& target,
                           const std::function<Delta()>& compare, Summary* summary) {
  Delta own;
  const auto offer = [&] {
    own = compare();
    const DeltaSummary& it = own.summary;
    return Value::list({it.base_id, it.elements, it.changed, it.whole_bytes, it.delta_bytes});
  };
  DeltaSummary all;
  const auto take = [&](int rank, const Value& message) {
    const Value::List& parts = message.as_list();
    const std::string& base_id = parts.at(0).as_string();
    all.base_id = rank == 0 || base_id == all.base_id ? base_id : "";
    all.elements += parts.at(1).as_int();
    all.changed += parts.at(2).as_int();
    all.whole_bytes += parts.at(3).as_int();
    all.delta_bytes += parts.at(4).as_int();
  };
  const auto decide = [&] {
    const DeltaPlan plan =
        all.base_id.empty() || all.elements == 0 ? DeltaPlan() : target.plan_delta(all);
    summary->delta = plan.delta;
    return Value::list(
        {plan.delta.has_value(), summary->needs_base(), plan.carries_all, target.to_reuse()});
  };
  const auto reply = operation.exchange<Value, Value>(
      Round::kMore, {.offer = offer, .take = take, .decide = decide});
  const Value::List& parts = reply.as_list();
  DeltaOrders orders{.writes_whole = !parts.at(1).as_bool(), .to_reuse = parts.at(3).as_string()};
  if (parts[0].as_bool()) orders.encoded = std::move(own.pieces);
  if (!orders.writes_whole) orders.non_finite = own.non_finite;
  if (orders.writes_whole && !parts[2].as_bool())
    std::erase_if(orders.encoded, std::not_fn(is_worth_carrying));
  // In the order of whole files, so that a stretch of one is a stretch of the other.
  std::ranges::stable_sort(orders.encoded, std::greater(), [](const EncodedPiece& it) {
    return element_size(it.slice->stored_dtype);
  });
  return orders;
}

}  // namespace torchcairn
