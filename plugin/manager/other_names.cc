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

struct NearMiss {
  std::optional<int64_t> number;
  std::string name;
  bool is_native;
  std::string to_restore;  // The name, or the file within it that restore() takes.

  auto operator<=>(const NearMiss&) const = default;
};

bool is_foreign_checkpoint(const FileInfo& file) {
  constexpr std::array kEndings = {".safetensors", ".pt", ".pth", ".ckpt", ".distcp", "model.bin"};
  return !file.is_directory && !save_id_of(file.name) &&
         std::ranges::any_of(kEndings, [&](const char* end) { return file.name.ends_with(end); });
}

bool stands_for_its_folder(const FileInfo& file) {
  return file.name.ends_with(".safetensors") || file.name.ends_with(".distcp");
}

std::optional<int64_t> last_number_in(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789";
  name = name.substr(0, name.find_last_of(kDigits) + 1);
  return parse_int(name.substr(name.find_last_not_of(kDigits) + 1));
}

// Looks into folders, and into those of a run that lies one level down.
void find_in(const Location& directory, const std::string& prefix, std::vector<NearMiss>& found) {
  for (const FileInfo& entry : directory.list()) {
    if (!prefix.empty() && !(entry.is_directory && last_number_in(entry.name))) continue;
    const std::string name = prefix + entry.name;
    const auto add = [&](bool is_native, std::string to_restore) {
      found.push_back({last_number_in(entry.name), name, is_native, std::move(to_restore)});
    };
    note_progress();
    if (is_foreign_checkpoint(entry)) add(false, name);
    if (!entry.is_directory) continue;
    try {
      const std::vector<FileInfo> files = (directory / entry.name).list();
      const auto foreign = std::ranges::find_if(files, is_foreign_checkpoint);
      if (std::ranges::count(files, kManifestName, &FileInfo::name) > 0) {
        add(true, name);
      } else if (foreign != files.end()) {
        add(false, std::ranges::any_of(files, stands_for_its_folder)
                       ? name
                       : formatted("{}/{}", name, foreign->name));
      } else if (prefix.empty()) {
        find_in(directory / entry.name, name + "/", found);
      }
    } catch (const StorageError&) {
      continue;  // Such as lost+found.
    }
  }
}

}  // namespace

bool warn_of_other_checkpoints(const Location& directory) {
  std::vector<NearMiss> found;
  find_in(directory, "", found);
  if (found.empty()) return false;
  std::ranges::sort(found, std::greater());
  std::vector<std::string> names;
  for (const NearMiss& each : found) names.push_back(quote(each.name));

  const NearMiss& furthest = found[0];
  const std::string path = (directory / furthest.to_restore).quoted();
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
