#include "cli/commands.h"

#include <CLI/CLI.hpp>

#include "base/text.h"
#include "cli/terminal.h"

namespace torchcairn::cli {
namespace {

constexpr std::string_view kOverview = R"(Examples:
  torchcairn ls runs/gpt
  torchcairn show runs/gpt/2000
  torchcairn verify runs/gpt
  torchcairn diff runs/gpt/1000 runs/gpt/2000
  torchcairn convert runs/gpt/2000 export --to safetensors --select model
  torchcairn export runs/gpt export --step best --dtype bfloat16
  torchcairn average runs/gpt/1000 runs/gpt/2000 soup --select model
  torchcairn copy runs/gpt s3://bucket/gpt
  torchcairn trim runs/gpt --exclude optimizer
  torchcairn gc runs/gpt --dry-run

Exit codes:
  0  success             3  not found       5  unsupported
  1  diff: they differ   4  damaged         6  any other failure
  2  bad usage

Each command has its own --help.)";

// Prints footers as they are: newer versions of CLI11 would reflow the examples.
class Formatter final : public CLI::Formatter {
 public:
  std::string make_help(const CLI::App* app, std::string name,
                        CLI::AppFormatMode mode) const override {
    std::string help = CLI::Formatter::make_help(app, std::move(name), mode);
    if (mode == CLI::AppFormatMode::Sub) return help;
    return formatted("{}\n\n{}\n", help.substr(0, help.find_last_not_of('\n') + 1),
                     app->get_footer());
  }
  std::string make_footer(const CLI::App* /*app*/) const override { return ""; }
};

class CommandLine {
 public:
  CommandLine() {
    app_.formatter(std::make_shared<Formatter>());
    app_.set_version_flag("--version", "torchcairn " TORCHCAIRN_VERSION, "Print the version");
    app_.require_subcommand(0, 1);
    app_.footer(std::string(kOverview));
    add_ls();
    add_show();
    add_verify();
    add_diff();
    add_convert();
    add_export();
    add_average();
    add_copy();
    add_trim();
    add_gc();
  }

  // The result refers to this object.
  Invocation parse(int count, const char* const* arguments) {
    try {
      app_.parse(count, arguments);
    } catch (const CLI::CallForVersion& version) {
      return printing(formatted("{}\n", version.what()));
    } catch (const CLI::Success&) {
      return printing(app_.help());
    } catch (const CLI::ParseError& error) {
      return refusing(error.what(), std::count(arguments, arguments + count, kJsonFlag) > 0);
    }
    if (run_) return {run_, common_.json};
    return refusing(
        "name a command: ls, show, verify, diff, convert, export, average, copy, trim or gc",
        false);
  }

 private:
  static constexpr std::string_view kJsonFlag = "--json";

  static Invocation printing(std::string text) {
    return {[text = std::move(text)] {
      print(text);
      return ExitCode::kSuccess;
    }};
  }

  Invocation refusing(std::string_view complaint, bool json) {
    const std::vector<CLI::App*> chosen = app_.get_subcommands();
    // Newer versions of CLI11 name the program too.
    const std::string name = app_.get_name() + ": ";
    if (complaint.starts_with(name)) complaint.remove_prefix(name.size());
    std::string message = formatted("{}. See torchcairn {}--help", complaint,
                                    chosen.empty() ? "" : chosen[0]->get_name() + " ");
    return {[message = std::move(message)]() -> ExitCode { throw InvalidArgumentError(message); },
            json};
  }

  CLI::App& add_command(const std::string& name, const std::string& summary,
                        std::initializer_list<std::string_view> examples,
                        std::function<ExitCode()> run) {
    CLI::App& command = *app_.add_subcommand(name, summary);
    const std::string before = formatted("\n  torchcairn {} ", name);
    command.footer(formatted("Examples:{}{}", before, join(examples, before)));
    command.add_flag(std::string(kJsonFlag), common_.json, "Print the result as JSON");
    command.callback([this, run = std::move(run)] { run_ = run; });
    return command;
  }

  static void add_repeatable(CLI::App& command, const std::string& name,
                             std::vector<std::string>& values, const std::string& text,
                             const std::string& meaning) {
    command.add_option(name, values, meaning)->allow_extra_args(false)->option_text(text);
  }

  void add_step(CLI::App& command, const std::string& more = "") {
    add_repeatable(command, "--step", common_.steps, "STEP",
                   "Of a run: latest (the default), best or a number" + more);
  }

  void add_select(CLI::App& command) {
    add_repeatable(command, "--select", common_.select, "KEY",
                   "Only this key or pattern and all below it; repeatable");
    add_repeatable(command, "--exclude", common_.exclude, "KEY",
                   "Leave out this key or pattern; repeatable");
  }

  void add_rename(CLI::App& command) {
    add_repeatable(command, "--rename", common_.renames, "OLD=NEW",
                   "Replace a prefix of keys, which may have stars; repeatable");
  }

  void add_io(CLI::App& command) {
    command.add_option("--memory", common_.io.memory_budget, "A bound on buffers (default: 64MiB)")
        ->transform(CLI::AsSizeValue(true))
        ->option_text("SIZE");
    command.add_option("--threads", common_.io.threads, "Threads (default: by the storage)")
        ->check(CLI::Range(1, 1024))
        ->option_text("N");
  }

  void add_ls() {
    CLI::App& command = add_command(
        "ls", "List the steps of a run",
        {"runs/gpt", "runs/gpt --metric accuracy --mode max", "runs/gpt --json | jq -r .latest"},
        [this] { return ls(ls_, common_); });
    command.add_option("run", ls_.run, "A manager's directory")->required();
    command.add_option("--metric", ls_.metric, "Choose the best step by this metric")
        ->option_text("NAME");
    command.add_option("--mode", ls_.mode, "Whether the lowest or the highest is best")
        ->check(CLI::IsMember({"min", "max"}))
        ->option_text("min|max");
  }

  void add_show() {
    CLI::App& command =
        add_command("show", "Show what a checkpoint holds",
                    {"runs/gpt/2000", "model.safetensors --select transformer.h.0 --all",
                     "runs/gpt/2000 --graphviz --depth 3 | dot -Tsvg > graph.svg",
                     "runs/gpt --stats --step all"},
                    [this] { return (show_.stats ? show_stats : show)(show_, common_); });
    command.add_option("path", show_.path, "A checkpoint of any format")->required();
    add_select(command);
    command
        .add_option("--depth", show_.depth, "Levels to show (default: as many as stay readable)")
        ->check(CLI::Range(1, 1000))
        ->excludes(std::string(kJsonFlag))
        ->option_text("N");
    command.add_flag("--all", show_.all, "Fold and shorten nothing");
    command.add_flag("--graphviz", show_.graphviz, "Print the object graph in the DOT language")
        ->excludes(std::string(kJsonFlag));
    command.add_flag("--stats", show_.stats, "Give each tensor's range, norm, NaNs and infinities")
        ->excludes("--graphviz", "--depth");
    add_step(command, ". With --stats, also all");
    add_io(command);
  }

  void add_verify() {
    CLI::App& command = add_command("verify", "Read and check every byte of checkpoints or runs",
                                    {"runs/gpt/2000", "runs/gpt runs/vit"},
                                    [this] { return verify(verify_, common_); });
    command.add_option("paths", verify_, "Checkpoints of any format, or runs")->required();
    add_repeatable(command, "--step", common_.steps, "STEP",
                   "Only this step of a run: latest, best or a number");
    add_io(command);
  }

  void add_diff() {
    CLI::App& command =
        add_command("diff", "List the keys that were added, removed or changed",
                    {"runs/gpt/1000 runs/gpt/2000 --select model",
                     "runs/gpt/2000 export --select model --rename model= --rtol 0.01"},
                    [this] { return diff(diff_, common_); });
    command.add_option("paths", diff_.paths, "Two checkpoints of any format, or one run")
        ->required()
        ->expected(1, 2);
    add_step(command, ". Give it twice for one on each side");
    add_select(command);
    add_rename(command);
    command.add_option("--atol", diff_.atol, "Allow this absolute difference")->option_text("X");
    command.add_option("--rtol", diff_.rtol, "Allow this difference relative to a")
        ->option_text("X");
    add_io(command);
  }

  void add_convert() {
    CLI::App& command =
        add_command("convert", "Copy a checkpoint into another format",
                    {"last.pth.tar imported",
                     "runs/gpt/2000 export --to safetensors --select model --dtype bfloat16"},
                    [this] { return convert(convert_, common_); });
    add_source_and_destination(command);
    add_format(command);
    add_conversion_options(command);
  }

  void add_export() {
    CLI::App& command = add_command(
        "export", "Write the weights for inference as safetensors",
        {"runs/gpt export --step best", "runs/gpt/2000 model.safetensors --dtype bfloat16"},
        [this] {
          convert_.kind = Purpose::kExport;
          convert_.to = "safetensors";
          return convert(convert_, common_);
        });
    add_source_and_destination(command);
    add_conversion_options(command);
  }

  void add_average() {
    CLI::App& command = add_command("average", "Write the mean of several checkpoints",
                                    {"runs/a runs/b soup --weights 3,1",
                                     "runs/gpt soup --step 1000 --step 2000 --select model"},
                                    [this] {
                                      convert_.kind = Purpose::kAverage;
                                      return convert(convert_, common_);
                                    });
    command.add_option("paths", convert_.sources, "Checkpoints of any format, then where to write")
        ->required()
        ->expected(2, -1);
    command.add_option("--weights", convert_.weights, "One for each checkpoint (default: equal)")
        ->allow_extra_args(false)
        ->delimiter(',')
        ->option_text("W,W");
    add_format(command);
    add_conversion_options(command);
  }

  void add_source_and_destination(CLI::App& command) {
    command
        .add_option_function<std::string>(
            "source", [this](const std::string& path) { convert_.sources = {path}; },
            "A checkpoint of any format, or a run")
        ->required();
    command.add_option("destination", convert_.destination, "Where to write")->required();
  }

  void add_format(CLI::App& command) {
    command
        .add_option(
            "--to", convert_.to,
            "torchcairn (the default), safetensors, torch, tf, or library for a trainer's own")
        ->option_text("FORMAT");
  }

  void add_conversion_options(CLI::App& command) {
    add_step(command);
    add_select(command);
    add_rename(command);
    command.add_option("--dtype", convert_.dtype, "Convert floating-point tensors to this type")
        ->option_text("DTYPE");
    command
        .add_option("--shard-size", convert_.shard_size,
                    "The largest safetensors or TensorFlow shard")
        ->transform(CLI::AsSizeValue(true))
        ->option_text("SIZE");
    command.add_option("--ranks", convert_.ranks, "How many wrote the source's safetensors slices")
        ->option_text("N");
    add_io(command);
  }

  void add_copy() {
    CLI::App& command =
        add_command("copy", "Copy what another place lacks of a run or a checkpoint",
                    {"runs/gpt s3://bucket/gpt", "s3://bucket/gpt gpt --step best"},
                    [this] { return copy(path_, convert_.destination, common_); });
    command.add_option("source", path_, "A run, or one checkpoint")->required();
    command.add_option("destination", convert_.destination, "Where to write")->required();
    add_repeatable(command, "--step", common_.steps, "STEP",
                   "Only this step: latest, best or a number; repeatable");
    add_io(command);
  }

  void add_trim() {
    CLI::App& command = add_command(
        "trim", "Take keys out of all steps but the latest, for good",
        {"runs/gpt --exclude optimizer", "runs/gpt --exclude ema --step 1000 --dry-run"},
        [this] { return trim(path_, is_dry_run_, common_); });
    command.add_option("run", path_, "A run, or one checkpoint")->required();
    add_repeatable(command, "--exclude", common_.exclude, "KEY",
                   "Take out this key or pattern; repeatable");
    add_repeatable(command, "--step", common_.steps, "STEP",
                   "Only of this step: latest, best or a number; repeatable");
    command.add_flag("--dry-run", is_dry_run_, "Only list what would be taken out");
    add_io(command);
  }

  void add_gc() {
    CLI::App& command = add_command("gc", "Remove what interrupted saves left behind",
                                    {"runs/gpt --dry-run", "runs/* --older-than 2h"},
                                    [this] { return gc(gc_, common_); });
    const std::map<std::string, double> seconds = {{"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86400}};
    command.add_option("paths", gc_.paths, "Checkpoints or runs")->required();
    command
        .add_option("--older-than", gc_.min_age,
                    "Spare saves that wrote within this time, in s, m, h or d (default: 24h). "
                    "0s ends any save that is under way")
        ->transform(CLI::AsNumberWithUnit(seconds, CLI::AsNumberWithUnit::UNIT_REQUIRED))
        ->option_text("AGE");
    command.add_flag("--dry-run", gc_.dry_run, "Only list what would be removed");
  }

  CLI::App app_{"Look inside checkpoints, check them, compare them and convert them.",
                "torchcairn"};
  std::function<ExitCode()> run_;
  Common common_;
  LsOptions ls_;
  ShowOptions show_;
  std::vector<std::string> verify_;
  DiffOptions diff_;
  ConvertArguments convert_;
  std::string path_;
  bool is_dry_run_ = false;
  GcOptions gc_;
};

}  // namespace

Invocation parse_command_line(int count, const char* const* arguments) {
  static CommandLine command_line;
  return command_line.parse(count, arguments);
}

ExitCode exit_code_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      return ExitCode::kUsage;
    case ErrorKind::kNotFound:
      return ExitCode::kNotFound;
    case ErrorKind::kCorruption:
    case ErrorKind::kFormat:
      return ExitCode::kDamaged;
    case ErrorKind::kUnsupported:
    case ErrorKind::kVersion:
      return ExitCode::kUnsupported;
    default:
      return ExitCode::kFailed;
  }
}

}  // namespace torchcairn::cli
