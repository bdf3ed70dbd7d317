#include "storage/privacy.h"

#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "base/text.h"
#include "storage/posix_file_system.h"
#include "storage/posix_permissions.h"
#include "torchcairn/errors.h"

namespace torchcairn {

bool has_permissions(const Location& location) {
  return creation_rules_of(location.fs()) != nullptr;
}

Audience audience_of(const Location& location) {
  return has_permissions(location) ? local_audience(location.path()) : Audience();
}

Location limited_to(Location location, const Audience& audience) {
  const CreationRules* given = creation_rules_of(location.fs());
  if (given == nullptr || audience == Audience()) return location;
  CreationRules rules = *given;
  rules.audience.narrow_to(audience);
  return {posix_file_system(std::move(rules)), location.path()};
}

Location private_directory(const Location& directory) {
  const CreationRules* given = creation_rules_of(directory.fs());
  if (given == nullptr) return directory;
  const std::string& path = directory.path();
  Location made(posix_file_system({given->audience, path}), path);
  make_directories(made);
  struct stat status{};
  if (lstat(path.c_str(), &status) == 0 && status.st_uid != geteuid()) {
    throw StorageError(
        formatted("{} belongs to another user, who could read all in it. Have it removed, or "
                  "choose another directory",
                  made.quoted()));
  }
  if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0 && chmod(path.c_str(), S_IRWXU) != 0) {
    const std::string reason = std::generic_category().message(errno);
    throw StorageError(
        formatted("cannot make {} private: {}. Choose another directory", made.quoted(), reason));
  }
  return made;
}

}  // namespace torchcairn
