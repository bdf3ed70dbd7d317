#include "interop/convert/staging.h"

#include <algorithm>
#include <set>

#include "base/limits.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "storage/hidden_names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Of two that see each other, the one whose claim sorts first waits so long for the other to yield.
constexpr double kPatienceForRival = 3;

std::set<std::string> rival_claims(const Location& own, const std::vector<std::string>& names) {
  const Location directory = own.directory();
  const std::set<std::string_view> wanted(names.begin(), names.end());
  std::set<std::string> rivals;
  for (const FileInfo& entry : directory.fs().list_starting_with(directory.path(), kClaimPrefix)) {
    if (entry.name == own.name()) continue;
    try {
      const std::string claimed = read_range(*(directory / entry.name).open(), 0, kMaxSectionBytes);
      if (std::ranges::any_of(split(claimed, '\0'), [&](auto it) { return wanted.contains(it); }))
        rivals.insert(entry.name);
    } catch (const NotFoundError&) {
      continue;  // The claim has just been withdrawn.
    }
  }
  return rivals;
}

}  // namespace

Claim::Claim(const Location& directory, const std::vector<std::string>& names)
    : file_(new Location(directory / formatted("{}{}", kClaimPrefix, random_hex(16)))) {
  write_file(*file_, join(names, std::string_view("\0", 1)));
  for (const Stopwatch waited;; sleep_unless_cancelled(0.1)) {
    const std::set<std::string> rivals = rival_claims(*file_, names);
    if (rivals.empty()) return;
    if (*rivals.begin() > file_->name() && waited.seconds() < kPatienceForRival) continue;
    throw ConflictError(
        formatted("another conversion is writing to {}. Choose another destination. If that one "
                  "was killed, remove its files and {}",
                  directory.quoted(), (directory / *rivals.begin()).quoted()));
  }
}

void Claim::Withdraw::operator()(const Location* file) const {
  const std::unique_ptr<const Location> owned(file);
  try {
    file->fs().remove(file->path());
  } catch (const std::exception& error) {
    log_warning(formatted("the claim of a conversion remains: {}", error.what()));
  }
}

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
