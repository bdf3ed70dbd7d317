#include "analysis/diff.h"

#include <array>

#include "base/dtype.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "cli/tree.h"
#include "layout/box.h"

namespace torchcairn::cli {
namespace {

std::string side_text(const Comparison::Side& side) {
  if (side.vertex == nullptr) return "";
  return side.spec == nullptr ? shortened(side.vertex->value.to_string(), 40)
                              : tensor_text(*side.spec);
}

Json side_json(const Comparison::Side& side) {
  if (side.vertex == nullptr) return nullptr;
  if (side.spec == nullptr) return {{"value", json_of(side.vertex->value)}};
  return {{"dtype", dtype_name(side.spec->dtype)}, {"shape", side.spec->shape}};
}

Json comparison_json(const std::string& key, const Comparison& comparison) {
  const std::optional<Difference>& difference = comparison.difference;
  const bool has_distance = comparison.has_distance();
  return {{"key", key},
          {"a", side_json(comparison.a)},
          {"b", side_json(comparison.b)},
          {"differing", difference ? Json(difference->count) : Json()},
          {"largest_difference", has_distance ? json_of(difference->largest) : Json()},
          {"at", has_distance ? Json(comparison.index()) : Json()}};
}

Json diff_json(const Diff& diff) {
  std::map<Change, Json::array_t> lists;
  for (const auto& [key, comparison] : diff.keys)
    lists[comparison.change()].push_back(comparison_json(key, comparison));
  Json::object_t assets;
  for (const auto& [name, change] : diff.assets) assets.emplace_back(name, change_name(change));
  const auto* top = diff.largest();
  return {
      {"equal", diff.is_empty()},
      {"same", diff.same_count},
      {"largest_difference", top == nullptr ? Json() : json_of(top->second.difference->largest)},
      {"largest_key", top == nullptr ? Json() : Json(top->first)},
      {"added", std::move(lists[Change::kAdded])},
      {"removed", std::move(lists[Change::kRemoved])},
      {"changed", std::move(lists[Change::kChanged])},
      {"assets", std::move(assets)}};
}

std::string elements_text(const Comparison& change) {
  if (!change.difference || change.a.spec == nullptr) return "";
  if (change.difference->count == 0) return "same values";
  std::string text = formatted("{} of {} differ", count_text(change.difference->count, ""),
                               count_text(volume(change.a.spec->shape), ""));
  if (!change.has_distance()) return text;
  return formatted("{}, by up to {:.6g} at {}", text, change.difference->largest,
                   shape_text(change.index()));
}

std::string diff_text(const Diff& diff) {
  if (diff.is_empty())
    return formatted("No differences in {}\n", count_text(diff.same_count, "key"));
  Table table("lll");
  std::map<Change, size_t> counts;
  const auto add = [&](Change change, const std::string& name, std::string contents,
                       std::string note) {
    ++counts[change];
    const char sign = std::string_view("+-~").at(static_cast<size_t>(change));
    table.add({formatted("{} {}", sign, name), std::move(contents), std::move(note)});
  };
  for (const auto& [key, comparison] : diff.keys) {
    std::string contents = side_text(comparison.a);
    if (const std::string after = side_text(comparison.b); after != contents)
      contents += comparison.change() == Change::kChanged ? " -> " + after : after;
    add(comparison.change(), key, contents, elements_text(comparison));
  }
  for (const auto& [name, change] : diff.assets) add(change, name, "asset", "");
  std::string text = table.to_string();
  for (const Change change : {Change::kAdded, Change::kRemoved, Change::kChanged})
    text += formatted("{} {}, ", count_text(counts[change], ""), change_name(change));
  text += formatted("{} the same", count_text(diff.same_count, ""));
  if (const auto* top = diff.largest()) {
    text += formatted(". The largest difference is {:.6g}, in {}", top->second.difference->largest,
                      key_text(top->first));
  }
  return text + "\n";
}

}  // namespace

ExitCode diff(const DiffOptions& options, const Common& common) {
  if (!(options.atol >= 0 && options.rtol >= 0))
    throw InvalidArgumentError("--atol and --rtol must be 0 or more");
  const std::vector<Address> addresses = addresses_of(options.paths, common.steps);
  if (addresses.size() != 2)
    throw InvalidArgumentError(
        "name two checkpoints, or one run and two steps. See torchcairn diff --help");
  const Input a(addresses[0], common);
  const Input b(addresses[1], common);
  const Diff result = [&] {
    ProgressBar bar("comparing");
    return diff_sources(a.source(), b.source(), key_choice(common), {options.atol, options.rtol},
                        bar.follow(common.io));
  }();
  if (common.json) {
    print_json(diff_json(result));
  } else {
    print(diff_text(result));
  }
  return result.is_empty() ? ExitCode::kSuccess : ExitCode::kDifferent;
}

}  // namespace torchcairn::cli
