#include "match/live_view.h"

namespace torchcairn {

EntryId LiveView::find(std::string_view key) const {
  if (by_key_.empty()) {
    for (EntryId id = 0; id < entries_.size(); ++id) by_key_[entries_[id].key] = id;
  }
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? kNoId : found->second;
}

TensorId LiveView::tensor_at(std::string_view key) const {
  const EntryId id = find(key);
  return id == kNoId ? kNoId : vertex(id).tensor;
}

Selected LiveView::selected(std::string_view key) const {
  if (is_left_alone(key)) return Selected::kNo;
  if (is_under(key, within_)) return selection_.of(key);
  return is_under(within_, key) ? Selected::kPartly : Selected::kNo;
}

Selected LiveView::selected(EntryId id) const {
  const Selected by_key = selected(key(id));
  if (by_key != Selected::kPartly || !vertex(id).is_leaf()) return by_key;
  const bool is_taken = is_under(key(id), within_) && selection_.takes_leaf(key(id));
  return is_taken ? Selected::kWholly : Selected::kNo;
}

EntryId LiveView::find_partly_selected(std::string_view key) const {
  return selected(key) == Selected::kPartly ? find(key) : kNoId;
}

bool LiveView::is_left_alone(std::string_view key) const {
  for (; !left_alone_.empty(); key = parent_key(key)) {
    if (left_alone_.contains(key)) return true;
    if (key.empty()) break;
  }
  return false;
}

}  // namespace torchcairn
