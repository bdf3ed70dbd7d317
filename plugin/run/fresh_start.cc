#include "run/fresh_start.h"

#include "base/language.h"
#include "base/log.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/names.h"
#include "format/removal.h"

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
  return !file.is_directory && has_checkpoint_ending(file.name);
}

// torch.save writes a zip archive whose first member is data.pkl, whatever the file is called.
bool is_torch_archive(const Location& directory, const FileInfo& file) {
  constexpr size_t kEnoughForFirstName = 320;
  if (file.is_directory || file.size == 0) return false;
  try {
    const std::string start = read_range(*(directory / file.name).open(), 0, kEnoughForFirstName);
    return start.starts_with("PK\3\4") && start.find("/data.pkl") != std::string::npos;
  } catch (const StorageError&) {
    return false;
  } catch (const NotFoundError&) {
    return false;
  }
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
    if (is_foreign_checkpoint(entry) || is_torch_archive(directory, entry)) add(false, name);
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

// Nothing for what a crashed save has left, or what holds no data.
std::optional<std::string> doubt_about(const Location& directory, const Step& unfinished) {
  const Location path = directory / unfinished.name;
  const FileInfo info = path.stat().value_or(FileInfo());
  if (info.is_link && !info.is_directory)
    return path.quoted() +
           " is a link that leads to no directory. If its disk is away, mount that first";
  if (info.is_directory && may_be_arriving(path))
    return path.quoted() + " has data but no manifest. If it is a copy, let it finish first";
  return std::nullopt;
}

}  // namespace

void check_fresh_start(const Location& directory, const History& history) {
  const auto refuse = [&](const std::string& reason) {
    throw AlreadyExistsError(formatted(
        "{} has no step to resume from, but {}. To start afresh, pass {}", directory.quoted(),
        reason,
        history.entries().empty() && !history.record().is_stored ? flag_text("resume", false)
                                                                 : flag_text("overwrite", true)));
  };
  if (!history.entries().empty()) {
    refuse(formatted("{} was left behind by a rollback. To resume from it, name it in restore()",
                     history.entries().back().to_string()));
  }
  for (const Step& step : history.unfinished()) {
    if (const std::optional<std::string> doubt = doubt_about(directory, step)) refuse(*doubt);
  }
  if (const std::optional<std::string> others = other_checkpoints_in(directory)) refuse(*others);
}

void warn_of_unfinished_steps(const Location& directory, const History& history,
                              const Position& resumed) {
  for (const Step& step : history.unfinished()) {
    if (step.position < resumed) continue;
    if (const auto doubt = doubt_about(directory, step))
      log_warning("passing over a step: " + *doubt);
    else if (!history.naming().is_own())
      log_warning(
          formatted("passing over {}, which was never finished", (directory / step.name).quoted()));
  }
}

std::optional<std::string> other_checkpoints_in(const Location& directory) {
  std::vector<NearMiss> found;
  find_in(directory, "", found);
  if (found.empty()) return std::nullopt;
  std::ranges::sort(found, std::greater());
  std::vector<std::string> names;
  for (const NearMiss& each : found) names.push_back(quote(each.name));

  const NearMiss& furthest = found[0];
  const std::string renaming =
      furthest.is_native
          ? formatted("move it to {}, or ",
                      furthest.number ? (directory / std::to_string(*furthest.number)).quoted()
                                      : "the number of its step")
          : "";
  return formatted("it holds {}. To resume from {}, {}call {} instead", join_first(names, 5),
                   names[0], renaming, restore_text((directory / furthest.to_restore).path()));
}

}  // namespace torchcairn
