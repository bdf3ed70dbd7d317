// The subcommands. Each prints its result, and throws CheckpointError if it gets none.
#pragma once

#include <functional>

#include "torchcairn/errors.h"
#include "torchcairn/options.h"

namespace torchcairn::cli {

// Scripts depend on these numbers.
enum class ExitCode : uint8_t {
  kSuccess = 0,
  kDifferent = 1,
  kUsage = 2,
  kNotFound = 3,
  kDamaged = 4,
  kUnsupported = 5,
  kFailed = 6,
};

ExitCode exit_code_of(ErrorKind kind);

// Options that several subcommands have.
struct Common {
  bool json = false;
  std::vector<std::string> select;
  std::vector<std::string> exclude;
  std::vector<std::string> renames;  // Each is "old=new".
  std::vector<std::string> steps;
  IoOptions io;
};

struct LsOptions {
  std::string run;
  std::string metric;  // Empty for the run's own.
  std::string mode;    // "min", "max", or empty for the run's own.
};

struct ShowOptions {
  std::string path;
  std::optional<size_t> depth;
  bool all = false;
  bool graphviz = false;
  bool stats = false;
};

struct DiffOptions {
  std::vector<std::string> paths;
  double atol = 0;
  double rtol = 0;
};

enum class Purpose : uint8_t { kCopy, kExport, kAverage };

struct ConvertArguments {
  Purpose kind = Purpose::kCopy;
  std::vector<std::string> sources;
  std::vector<double> weights;
  std::string destination;  // For an average it is the last of `sources` instead.
  std::string to = "torchcairn";
  std::optional<std::string> dtype;
  std::optional<uint64_t> shard_size;
  std::optional<int64_t> ranks;
};

struct GcOptions {
  std::vector<std::string> paths;
  double min_age = 24 * 3600;
  bool dry_run = false;
};

ExitCode ls(const LsOptions& options, const Common& common);
ExitCode show(const ShowOptions& options, const Common& common);
ExitCode show_stats(const ShowOptions& options, const Common& common);
ExitCode verify(const std::vector<std::string>& paths, const Common& common);
ExitCode diff(const DiffOptions& options, const Common& common);
ExitCode convert(const ConvertArguments& arguments, const Common& common);
ExitCode copy(const std::string& source, const std::string& destination, const Common& common);
ExitCode trim(const std::string& path, bool dry_run, const Common& common);
ExitCode gc(const GcOptions& options, const Common& common);

struct Invocation {
  std::function<ExitCode()> run;
  bool json = false;
};

// What the command line asks for, which may be to print help or a complaint about it.
Invocation parse_command_line(int count, const char* const* arguments);

}  // namespace torchcairn::cli
