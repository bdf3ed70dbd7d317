#include "restore/restore_outcome.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/text.h"
#include "graph/fit.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

void append(std::vector<std::string>& keys, const std::vector<std::string>& more) {
  keys.insert(keys.end(), more.begin(), more.end());
}

// Replaces what `status` says of the keys under `key`.
void absorb(Status& status, std::string_view key, const Status& later) {
  const auto is_redone = [&](const std::string& other) { return is_under(other, key); };
  for (const auto list :
       {&Status::restored, &Status::missing, &Status::unused, &Status::pending, &Status::cast}) {
    std::erase_if(status.*list, is_redone);
    append(status.*list, later.*list);
  }
  std::erase_if(status.reasons, [&](const auto& reason) { return is_redone(reason.first); });
  status.reasons.insert(later.reasons.begin(), later.reasons.end());
  tidy_status(status);
}

}  // namespace

RestoreOutcome::RestoreOutcome(Status status, std::shared_ptr<Source> source,
                               RestoreRequest request)
    : request_(std::move(request)), status_(std::move(status)) {
  if (request_.check) to_check_ = source;
  if (status_.pending.empty()) return;
  source_ = std::move(source);
  source_->hold();
}

bool RestoreOutcome::admit(const std::string& key, const TensorSpec& saved, const TensorSpec& live,
                           bool differs_from_tie) {
  const bool casts = request_.options.cast ||
                     (request_.casts_floats && is_floating(saved.dtype) && is_floating(live.dtype));
  std::optional<std::string> reason = misfit(saved, live, casts);
  if (!reason && differs_from_tie) reason = kTieConflict;
  if (reason) {
    refuse(key, std::move(*reason));
    return false;
  }
  const std::scoped_lock lock(status_lock_);
  if (saved.dtype != live.dtype) from_hooks_.cast.push_back(key);
  return true;
}

void RestoreOutcome::refuse(const std::string& key, std::string reason) {
  const std::scoped_lock lock(status_lock_);
  from_hooks_.reasons[key] = std::move(reason);
}

void RestoreOutcome::note_unmatched(const std::vector<std::string>& missing,
                                    const std::vector<std::string>& unused) {
  const std::scoped_lock lock(status_lock_);
  append(from_hooks_.missing, missing);
  append(from_hooks_.unused, unused);
}

void RestoreOutcome::finish(const std::exception_ptr& failure) {
  // Later calls follow attach(), in which the other ranks have no part.
  const bool is_collective = !is_finished_.exchange(true);
  apply_together(is_collective ? request_.options : RestoreOptions(), [&] {
    if (failure) std::rethrow_exception(failure);
    amend_status();
  });
}

void RestoreOutcome::amend_status() {
  const RestoreOptions& options = request_.options;
  const Selection wanted =
      Renames(options.rename).apply(Selection(options.select, options.exclude));
  const std::scoped_lock lock(status_lock_);
  Status found = std::exchange(from_hooks_, {});
  // A tensor that was not admitted looks missing to its module.
  std::erase_if(found.missing, [&](const std::string& key) {
    return wanted.of(key) == Selected::kNo || found.reasons.contains(key);
  });
  for (const auto list : {&Status::missing, &Status::unused, &Status::cast})
    append(status_.*list, found.*list);
  status_.reasons.insert(found.reasons.begin(), found.reasons.end());
  const std::set<std::string> unused(found.unused.begin(), found.unused.end());
  std::erase_if(status_.restored, [&](const std::string& key) {
    return unused.contains(key) || found.reasons.contains(key);
  });
  tidy_status(status_);
  const std::shared_ptr<Source> source = std::move(to_check_);
  try {
    if (source && !(found.unused.empty() && found.reasons.empty()))
      request_.check(*source, request_.keys(), status_);
  } catch (const MismatchError& error) {
    throw MismatchError(std::string(error.message()), kPartlyWritten);
  }
  if (request_.accepts(status_)) return;
  throw MismatchError(
      formatted("a module that loads its own state found differences:\n{}\nUse strict=False to "
                "restore what matches",
                status_.to_string()),
      kPartlyWritten);
}

std::optional<Restored> RestoreOutcome::attach(const std::string& key, const LiveState& live) {
  const std::scoped_lock reading(reading_);
  std::shared_ptr<Source> source = with_status([&](const Status&) { return source_; });
  if (!source) return std::nullopt;
  RestoreRequest request = request_;
  request.within = key;
  // Ranks attach children when they like, so this is no collective operation.
  if (const std::shared_ptr<Group> group = std::exchange(request.options.group, nullptr)) {
    request.rank = group->rank();
    request.world_size = group->size();
  }
  Restored restored =
      restore_state([&] { return source; }, [&]() -> const LiveState& { return live; }, request);

  const std::scoped_lock lock(status_lock_);
  absorb(status_, key, restored.status);
  if (status_.pending.empty()) source_.reset();
  return restored;
}

void RestoreOutcome::drop_pending() {
  const std::scoped_lock lock(status_lock_);
  status_.pending.clear();
  source_.reset();
}

}  // namespace torchcairn
