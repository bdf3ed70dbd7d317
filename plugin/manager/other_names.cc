#include "manager/other_names.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

struct Found {
  std::optional<int64_t> number;
  std::string name;
  bool is_native;

  auto operator<=>(const Found&) const = default;
};

bool is_foreign_checkpoint(const FileInfo& file) {
  constexpr std::array kEndings = {".safetensors", ".pt", ".pth", ".ckpt", ".distcp", "model.bin"};
  return !file.is_directory && !save_id_of(file.name) &&
         std::ranges::any_of(kEndings, [&](const char* end) { return file.name.ends_with(end); });
}

std::optional<int64_t> last_number_in(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789";
  name = name.substr(0, name.find_last_of(kDigits) + 1);
  return parse_int(name.substr(name.find_last_not_of(kDigits) + 1));
}

// Nothing if the entry is no checkpoint. Otherwise, whether it is one of torchcairn's.
std::optional<bool> classify(const Location& directory, const FileInfo& entry) {
  if (!entry.is_directory)
    return is_foreign_checkpoint(entry) ? std::optional(false) : std::nullopt;
  try {
    const std::vector<FileInfo> files = (directory / entry.name).list();
    if (std::ranges::count(files, kManifestName, &FileInfo::name) > 0) return true;
    if (std::ranges::any_of(files, is_foreign_checkpoint)) return false;
    return std::nullopt;
  } catch (const StorageError&) {
    return std::nullopt;  // Such as lost+found.
  }
}

}  // namespace

bool warn_of_other_checkpoints(const Location& directory) {
  std::vector<Found> found;
  for (const FileInfo& entry : directory.list()) {
    if (const std::optional<bool> is_native = classify(directory, entry))
      found.push_back({last_number_in(entry.name), entry.name, *is_native});
    note_progress();
  }
  if (found.empty()) return false;
  std::ranges::sort(found, std::greater());
  std::vector<std::string> names;
  for (const Found& each : found) names.push_back(quote(each.name));

  const Found& furthest = found[0];
  const std::string path = (directory / furthest.name).quoted();
  const std::string renaming =
      furthest.is_native
          ? formatted("rename it to {}, or ",
                      furthest.number ? quote(std::to_string(*furthest.number)) : "its step")
          : "";
  log_warning(
      formatted("{} has no steps, so the run starts afresh, but it holds {}. A step is a "
                "torchcairn checkpoint whose name is a plain number. To resume from {}, {}call "
                "torchcairn.restore({}, state) first",
                directory.quoted(), join_first(names, 5), names[0], renaming, path));
  return true;
}

}  // namespace torchcairn
