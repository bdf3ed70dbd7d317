#include "interop/convert/staging.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {

void check_vacant(const Location& location) {
  if (location.stat()) refuse_to_replace(location);
}

void refuse_to_replace(const Location& location) {
  throw AlreadyExistsError(formatted(
      "{} exists, and a conversion replaces nothing. Remove it or choose another destination",
      location.quoted()));
}

Staging::Staging(Location directory, const std::vector<std::string>& names)
    : directory_(std::move(directory)) {
  const bool is_object_store = directory_.is_on_object_store();
  if (is_object_store) claim_.emplace(directory_, names);
  for (const std::string& name : names) {
    check_vacant(final_.emplace_back(directory_ / name));
    staged_.push_back(is_object_store ? final_.back() : hidden_name());
  }
  litter_ = staged_;
  if (is_object_store) return;
  for (const Location& file : final_) make_parents(file);
  create_by_renaming(hidden_name(), scratch_file());
}

Staging::~Staging() {
  try {
    for (; !litter_.empty(); litter_.pop_back()) directory_.fs().remove(litter_.back().path());
    for (; !directories_.empty(); directories_.pop_back())
      directory_.fs().remove_directory(directories_.back().path());
  } catch (const std::exception& error) {
    log_warning(formatted("the temporary files of a conversion remain: {}", error.what()));
  }
}

void Staging::make_parents(const Location& file) {
  const std::optional<Location> parent = file.parent();
  if (!parent) return;
  if (parent->stat().value_or(FileInfo()).is_directory) return;
  make_parents(*parent);
  make_directories(*parent);
  if (std::ranges::count(directories_, parent->path(), &Location::path) == 0)
    directories_.push_back(*parent);
}

Location Staging::hidden_name() const {
  return directory_ / formatted(".torchcairn-{}.partial", random_hex(16));
}

Location Staging::scratch_file() { return litter_.emplace_back(hidden_name()); }

void Staging::publish() {
  FileSystem& fs = directory_.fs();
  const size_t hidden = litter_.size();
  for (size_t i = 0; i < final_.size() && !claim_; ++i) {
    // Unlike a rename, a link cannot replace what another writer has just put there.
    if (!fs.link(staged_[i].path(), final_[i].path())) {
      check_vacant(final_[i]);
      fs.rename(staged_[i].path(), final_[i].path());
    }
    litter_.push_back(final_[i]);
    fs.sync_directory(final_[i].directory().path());
  }
  litter_.erase(litter_.begin() + (claim_ ? 0 : hidden), litter_.end());
  directories_.clear();
}

}  // namespace torchcairn
