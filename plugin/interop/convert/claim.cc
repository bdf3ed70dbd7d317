#include "interop/convert/claim.h"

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
      continue;  // It has just been withdrawn.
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

}  // namespace torchcairn
