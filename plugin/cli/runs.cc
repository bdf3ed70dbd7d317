// The commands that move and slim whole runs.
#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "interop/runs/copy.h"
#include "interop/runs/trim.h"

namespace torchcairn::cli {

ExitCode copy(const std::string& source, const std::string& destination, const Common& common) {
  const CopyReport report = [&] {
    ProgressBar bar("copying");
    return copy_checkpoints(source, destination, {common.steps, bar.follow(common.io)});
  }();
  if (common.json) {
    print_json({{"copied", report.copied},
                {"present", report.present},
                {"other_files", report.other_files},
                {"bytes", report.bytes}});
    return ExitCode::kSuccess;
  }
  print(formatted(
      "Copied {} and {} ({}) to {}{}\n", count_text(report.copied.size(), "checkpoint"),
      count_text(report.other_files.size(), "other file"), size_text(report.bytes),
      Location::resolve(destination).quoted(),
      report.present.empty() ? "" : formatted(", which had {} already", report.present.size())));
  return ExitCode::kSuccess;
}

ExitCode trim(const std::string& path, bool dry_run, const Common& common) {
  const auto trimmed = [&] {
    ProgressBar bar("trimming");
    return torchcairn::trim(path,
                            {key_choice(common), common.steps, dry_run, bar.follow(common.io)});
  }();
  Table table("rl");
  Json::array_t list;
  uint64_t total = 0;
  for (const auto& [step, bytes] : trimmed) {
    table.add({size_text(bytes), step});
    list.push_back({{"path", step}, {"bytes", bytes}});
    total += bytes;
  }
  if (common.json) {
    print_json({{"dry_run", dry_run}, {"trimmed", std::move(list)}, {"bytes", total}});
  } else {
    print(table.to_string() + formatted("{} {} out of {}\n", dry_run ? "Would take" : "Took",
                                        size_text(total),
                                        count_text(trimmed.size(), "checkpoint")));
  }
  return ExitCode::kSuccess;
}

}  // namespace torchcairn::cli
