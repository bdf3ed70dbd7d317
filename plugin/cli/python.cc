#include "cli/python.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "storage/location.h"
#include "storage/temporary_directory.h"

namespace torchcairn::cli {
namespace {

constexpr int kPackageIsAbsent = 125;

// Plain -m would import from the working directory, which may be a downloaded checkpoint's.
constexpr const char* kLauncher = R"(
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, runpy
if importlib.util.find_spec("torchcairn") is None:
    sys.exit(125)
runpy.run_module("torchcairn._api.command_helper", run_name="__main__", alter_sys=True)
)";

std::string interpreter() {
  const char* chosen = std::getenv("TORCHCAIRN_PYTHON");  // NOLINT(*-mt-unsafe): nothing sets it.
  return chosen == nullptr || *chosen == '\0' ? "python3" : chosen;
}

[[noreturn]] void fail_without_package(const std::string& reason) {
  throw UnsupportedError(
      formatted("writing a torch.save file needs the Python package torchcairn, but {}. Install "
                "the package, or set TORCHCAIRN_PYTHON to an interpreter that has it",
                reason));
}

// The child gets a process group of its own, so that Ctrl-C reaches it once, through wait_for().
pid_t spawn(std::vector<std::string> arguments, const Location& output, const Location& errors) {
  std::vector<char*> pointers;
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  constexpr int kCreate = O_WRONLY | O_CREAT;
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, output.path().c_str(), kCreate, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, errors.path().c_str(), kCreate, 0600);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t interrupt;
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  posix_spawnattr_setsigdefault(&attributes, &interrupt);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  pid_t child = 0;
  const int error =
      posix_spawnp(&child, pointers[0], &files, &attributes, pointers.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) {
    fail_without_package(formatted("{} does not start: {}", quote(arguments[0]),
                                   std::generic_category().message(error)));
  }
  return child;
}

// The exit code, as a shell would give it.
int wait_for(pid_t child) {
  int status = 0;
  try {
    for (pid_t ended = 0; ended != child; ended = waitpid(child, &status, WNOHANG)) {
      if (ended < 0) throw CheckpointError("lost track of Python: is SIGCHLD ignored?");
      throw_if_cancelled();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  } catch (const CancelledError&) {
    kill(child, SIGINT);
    waitpid(child, &status, 0);
    throw;
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

std::string end_of(const Location& log) {
  const std::unique_ptr<ReadableFile> file = log.open();
  const uint64_t size = std::min<uint64_t>(file->size(), 64 * kKiB);
  const std::string text = read_range(*file, file->size() - size, size);
  return text.substr(0, text.find_last_not_of('\n') + 1);
}

// Returns what the package prints.
std::string run_package(const std::vector<std::string>& arguments, const IoOptions& options) {
  const TemporaryDirectory directory;
  const Location output = Location::resolve(directory.path()) / "output";
  const Location errors = Location::resolve(directory.path()) / "errors";
  std::vector<std::string> command = {interpreter(), "-c", kLauncher};
  command.insert(command.end(), arguments.begin(), arguments.end());
  command.push_back(formatted("--memory-budget={}", options.memory_budget));
  if (options.threads > 0) command.push_back(formatted("--threads={}", options.threads));

  const ProgressBar bar("converting in Python");
  const int code = wait_for(spawn(std::move(command), output, errors));
  if (code == kPackageIsAbsent) fail_without_package(quote(interpreter()) + " does not have it");
  const std::string said = end_of(errors);
  if (code != 0) {
    rethrow_typed(std::runtime_error(said));
    throw CheckpointError(
        formatted("{} failed with exit code {}\n{}", quote(interpreter()), code, said));
  }
  if (!said.empty()) complain("Python says: " + said);
  return read_range(*output.open(), 0, UINT64_MAX);
}

}  // namespace

ConvertReport convert_in_python(const ConvertSources& sources, const std::string& destination,
                                const ConvertRequest& options, bool is_for_library) {
  std::vector<std::string> arguments = {destination};
  if (is_for_library) arguments.emplace_back("--for-library");
  const auto add_each = [&](std::string_view flag, const auto& values) {
    for (const auto& value : values) arguments.push_back(formatted("--{}={}", flag, value));
  };
  add_each("source", sources.paths);
  add_each("wanted", sources.wanted);
  add_each("weight", sources.weights.value_or(std::vector<double>()));
  add_each("select", options.keys.select);
  add_each("exclude", options.keys.exclude);
  for (const auto& [from, to] : options.keys.rename)
    arguments.push_back(formatted("--rename={}={}", from, to));
  if (sources.ranks) arguments.push_back(formatted("--ranks={}", *sources.ranks));
  if (sources.weights) arguments.emplace_back("--average");
  if (options.dtype) arguments.push_back(formatted("--dtype={}", dtype_name(*options.dtype)));
  // The user's start-up and exit hooks may print too.
  const std::string printed = run_package(arguments, options.io);
  const size_t start = std::min(printed.rfind(R"({"tensor_count": )"), printed.size());
  const std::string line = printed.substr(start, printed.find('\n', start) - start);
  const Json report = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (!report.is_object()) throw CheckpointError("Python gave no report of the conversion");
  return {report.at("tensor_count"), report.at("tensor_bytes"), report.at("left_out"),
          report.at("tied")};
}

}  // namespace torchcairn::cli
