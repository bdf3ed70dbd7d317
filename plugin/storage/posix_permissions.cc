#include "storage/posix_permissions.h"

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <fstream>
#include <optional>

namespace torchcairn {
namespace {

constexpr mode_t kOwnerMayUse = S_IRUSR | S_IWUSR;
constexpr mode_t kGroupMayUse = S_IRGRP | S_IWGRP;
constexpr mode_t kOthersMayUse = S_IROTH | S_IWOTH;

// umask() can only tell it by changing it, for all threads.
std::optional<mode_t> current_umask() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (mode_t mask = 0; word == "Umask:" && status >> std::oct >> mask) return mask;
  }
  return std::nullopt;
}

std::string directory_above(const std::string& path) { return path.substr(0, path.rfind('/') + 1); }

bool has_attribute(const std::string& path, const char* name) {
  return getxattr(path.c_str(), name, nullptr, 0) > 0;
}

gid_t group_of_new_file(const std::string& path) {
  struct stat parent{};
  const bool is_inherited =
      stat(directory_above(path).c_str(), &parent) == 0 && (parent.st_mode & S_ISGID) != 0;
  return is_inherited ? parent.st_gid : getegid();
}

}  // namespace

Audience local_audience(const std::string& path) {
  using Kind = Audience::Kind;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  const bool is_directory = S_ISDIR(status.st_mode);
  if ((status.st_mode & (is_directory ? S_IXGRP : S_IRGRP)) == 0) return {Kind::kNobody};
  if ((status.st_mode & (is_directory ? S_IXOTH : S_IROTH)) != 0) return {};
  // With an access list, the group's bits are only the most that any of its entries grants.
  if (has_attribute(path, "system.posix_acl_access")) {
    const bool is_inherited = has_attribute(directory_above(path), "system.posix_acl_default");
    return {is_inherited ? Kind::kUsualGroup : Kind::kNobody};
  }
  // Nobody has chosen that group, if this is how all of the process's files come out.
  if (status.st_gid == getegid() && (current_umask().value_or(0) & S_IROTH) != 0)
    return {Kind::kUsualGroup};
  return {Kind::kOneGroup, status.st_gid};
}

mode_t creation_mode(const std::string& path, const Audience& audience) {
  using Kind = Audience::Kind;
  if (audience.kind == Kind::kEveryone) return kOwnerMayUse | kGroupMayUse | kOthersMayUse;
  const bool has_group =
      audience.kind == Kind::kUsualGroup ||
      (audience.kind == Kind::kOneGroup && audience.group == group_of_new_file(path));
  return has_group ? kOwnerMayUse | kGroupMayUse : kOwnerMayUse;
}

void open_to_group(int descriptor, const Audience& audience) {
  struct stat status{};
  if (audience.kind != Audience::Kind::kOneGroup || fstat(descriptor, &status) != 0 ||
      status.st_gid == audience.group) {
    return;
  }
  if (fchown(descriptor, status.st_uid, audience.group) == 0)
    fchmod(descriptor, kOwnerMayUse | (kGroupMayUse & ~current_umask().value_or(kGroupMayUse)));
}

}  // namespace torchcairn
