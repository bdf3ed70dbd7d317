#include <atomic>
#include <csignal>

#include "base/language.h"
#include "base/parallel.h"
#include "cli/commands.h"
#include "cli/json.h"
#include "cli/terminal.h"
#include "torchcairn/logging.h"

namespace torchcairn::cli {
namespace {

std::atomic<int> received_signal = 0;

// The first signal lets the work clean up after itself. The second ends the process at once.
void catch_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    action.sa_handler = [](int received) { received_signal = received; };
    action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
    sigaction(number, &action, nullptr);
  }
}

ExitCode report(const CheckpointError& error, bool json) {
  complain(error.message());
  try {
    if (json) print_json({{"error", error_json(error)}});
  } catch (const StorageError&) {
    return ExitCode::kFailed;
  }
  return exit_code_of(error.kind());
}

ExitCode run_to_end(const Invocation& invocation) {
  set_log_callback([](LogLevel level, const std::string& line) {
    if (level == LogLevel::kWarning) complain(line);
  });
  speak_python();
  catch_signals();
  ExitCode code = ExitCode::kFailed;
  const auto task = Task::start([&] { code = invocation.run(); });
  while (!task->wait_for(0.02)) {
    if (received_signal != 0) task->cancel();
  }
  // Dying of the signal tells a shell to stop its script too.
  if (received_signal != 0) std::raise(received_signal);
  try {
    task->get();
    return code;
  } catch (const CheckpointError& error) {
    return report(error, invocation.json);
  } catch (const std::exception& error) {
    return report(CheckpointError(error.what()), invocation.json);
  }
}

}  // namespace
}  // namespace torchcairn::cli

int main(int count, char** arguments) {
  namespace cli = torchcairn::cli;
  return static_cast<int>(cli::run_to_end(cli::parse_command_line(count, arguments)));
}
