#include "analysis/statistics.h"
#include "base/dtype.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "cli/tree.h"

namespace torchcairn::cli {
namespace {

struct Measured {
  struct Tensor {
    std::string key;
    std::string text;
    Statistics statistics;
  };

  std::string path;
  std::vector<Tensor> tensors{};  // A tied one is under its first key.
  Statistics total{};             // Of the floating-point ones.
  std::vector<std::string> bad_keys{};
};

Measured measure(const Address& address, const Common& common) {
  const Input input(address, common);
  const Graph part = input.part(common);
  ProgressBar bar("reading " + Location::resolve(input.path()).name());
  const auto found = measure_tensors(input.source(), part, bar.follow(common.io));
  const KeyIndex keys(part);
  Measured measured{input.path()};
  for (const auto& [tensor, statistics] : found) {
    const std::string key(keys.key_of(tensor));
    const TensorSpec& spec = part.tensors[tensor];
    measured.tensors.push_back({key, tensor_text(spec), statistics});
    if (is_floating(spec.dtype) || is_complex(spec.dtype)) measured.total.add(statistics);
    if (!statistics.is_finite()) measured.bad_keys.push_back(key);
  }
  return measured;
}

Json statistics_json(const Statistics& statistics) {
  return {{"min", statistics.has_range() ? json_of(statistics.min) : Json()},
          {"max", statistics.has_range() ? json_of(statistics.max) : Json()},
          {"norm", json_of(statistics.norm)},
          {"nans", statistics.nans},
          {"infinities", statistics.infinities}};
}

Json measured_json(const Measured& measured) {
  Json::object_t tensors;
  for (const Measured::Tensor& tensor : measured.tensors)
    tensors.emplace_back(tensor.key, statistics_json(tensor.statistics));
  return {{"path", measured.path},
          {"total", statistics_json(measured.total)},
          {"not_finite", measured.bad_keys},
          {"tensors", std::move(tensors)}};
}

Table statistics_table(std::string first, std::string last) {
  Table table("lrrrrrl");
  table.add({std::move(first), "min", "max", "norm", "NaN", "inf", std::move(last)});
  return table;
}

void add_statistics(Table& table, std::string name, const Statistics& statistics,
                    std::string note) {
  const auto number = [&](double value) {
    return statistics.has_range() ? formatted("{:.4g}", value) : "-";
  };
  table.add({std::move(name), number(statistics.min), number(statistics.max),
             number(statistics.norm), count_text(statistics.nans, ""),
             count_text(statistics.infinities, ""), std::move(note)});
}

std::string tensors_text(const Measured& measured) {
  Table table = statistics_table("key", "");
  for (const Measured::Tensor& tensor : measured.tensors)
    add_statistics(table, tensor.key, tensor.statistics, tensor.text);
  add_statistics(table, "(all floating-point)", measured.total, "");
  if (measured.bad_keys.empty()) return table.to_string() + "All numbers are finite\n";
  return formatted("{}NaN or infinity in {}: {}\n", table.to_string(),
                   count_text(measured.bad_keys.size(), "tensor"),
                   printable(join_first(measured.bad_keys, 5)));
}

void show_all_steps(const std::string& run, const Common& common) {
  const std::vector<std::string> paths = checkpoints_of_run(existing_directory(run));
  if (paths.empty()) throw NotFoundError(quote(run) + " is not a run with a step");
  Table table = statistics_table("step", "not finite");
  Json::array_t steps;
  for (const std::string& path : paths) {
    const Measured measured = measure({path}, common);
    add_statistics(table, Location::resolve(path).name(), measured.total,
                   measured.bad_keys.empty() ? "" : join_first(measured.bad_keys, 2));
    if (common.json) steps.push_back(measured_json(measured));
  }
  common.json ? print_json({{"steps", std::move(steps)}}) : print(table.to_string());
}

}  // namespace

ExitCode show_stats(const ShowOptions& options, const Common& common) {
  if (common.steps == std::vector<std::string>{"all"}) {
    show_all_steps(options.path, common);
  } else {
    const Measured measured = measure(only_address(options.path, common), common);
    common.json ? print_json(measured_json(measured)) : print(tensors_text(measured));
  }
  return ExitCode::kSuccess;
}

}  // namespace torchcairn::cli
