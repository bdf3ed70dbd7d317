#include "interop/rank_files.h"

#include <algorithm>
#include <map>

#include "base/text.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

constexpr std::string_view kWorldSize = "_world_size_";

// The digits that follow `mark`.
std::optional<int64_t> number_after(std::string_view name, std::string_view mark) {
  const size_t start = name.find(mark);
  if (start == std::string_view::npos) return std::nullopt;
  name.remove_prefix(start + mark.size());
  return parse_int(name.substr(0, name.find_first_not_of("0123456789")));
}

// The `names` that `passes` accepts. They must be of the ranks from 0 on, and at least `count`.
std::vector<Location> files_by_rank(const Location& folder, const std::vector<std::string>& names,
                                    const std::function<bool(std::string_view)>& passes,
                                    int64_t count) {
  std::map<int64_t, std::string> by_rank;
  for (const std::string& name : names) {
    const std::optional<int64_t> rank = rank_in_name(name);
    if (!rank || name.starts_with('.') || !passes(name)) continue;
    if (const auto [other, is_new] = by_rank.emplace(*rank, name); !is_new) {
      throw CorruptionError(formatted("{} has both {} and {}, which are of different saves",
                                      folder.quoted(), quote(other->second), quote(name)));
    }
  }
  std::vector<Location> files;
  for (int64_t rank = 0; !by_rank.empty() && (rank < count || rank < std::ssize(by_rank)); ++rank) {
    const auto found = by_rank.find(rank);
    if (found == by_rank.end()) {
      throw CorruptionError(formatted(
          "{} is missing. If each node has saved to its own disk, bring their files together",
          (folder / renamed_for_rank(by_rank.begin()->second, rank)).quoted()));
    }
    files.push_back(folder / found->second);
  }
  return files;
}

bool is_of_zero(std::string_view name) {
  return name.find("zero_pp_rank_") != std::string_view::npos && name.ends_with("_states.pt");
}

std::optional<Part> zero_in(const Location& folder, const std::vector<std::string>& names) {
  const auto is_optimizer = [](std::string_view it) { return it.ends_with(kZeroOptimizerSuffix); };
  const auto is_model = [](std::string_view it) { return it.ends_with("_model_states.pt"); };
  if (std::ranges::none_of(names, is_of_zero)) return std::nullopt;
  for (const std::string& name : names) {
    const char* more = nullptr;
    if (number_after(name, "mp_rank_") > 0) more = "tensor parallelism";
    if (name.starts_with("layer_")) more = "a pipeline";
    if (name.find("expert_") != std::string::npos || name.starts_with("expp_")) more = "experts";
    if (name == "offloaded_tensors") more = "an offload to NVMe";
    if (more == nullptr) continue;
    throw UnsupportedError(
        formatted("{} shows that DeepSpeed has saved {} with {}, which only "
                  "DeepSpeed can read",
                  quote(name), folder.quoted(), more));
  }
  const std::vector<Location> optimizers = files_by_rank(folder, names, is_optimizer, 1);
  Part part{Format::kDeepSpeed, files_by_rank(folder, names, is_model, std::ssize(optimizers))};
  if (part.files.empty()) part.files.push_back(folder / "mp_rank_00_model_states.pt");
  if (optimizers.empty())
    throw CorruptionError(folder.quoted() + " lacks the optimizer's files, which hold the weights");
  part.files.insert(part.files.end(), optimizers.begin(), optimizers.end());
  return part;
}

}  // namespace

std::optional<int64_t> rank_in_name(std::string_view name) {
  return number_after(name,
                      name.find(kWorldSize) == std::string_view::npos ? "pp_rank_" : "_rank_");
}

std::string renamed_for_rank(std::string name, int64_t rank) {
  const std::string old = formatted("_rank_{}", rank_in_name(name).value_or(0));
  const size_t place = name.find(old);
  return place == std::string::npos ? name
                                    : name.replace(place, old.size(), formatted("_rank_{}", rank));
}

std::optional<Part> find_zero(const Location& directory, const std::vector<std::string>& files) {
  const auto has_latest = std::ranges::count(files, "latest") > 0;
  if (!has_latest) return zero_in(directory, files);
  std::string tag = read_range(*(directory / "latest").open(), 0, 256);
  tag.erase(tag.find_last_not_of(" \r\n") + 1);
  if (!is_bare_name(tag)) return std::nullopt;
  const Location folder = directory / tag;
  const auto is_folder = [](const Location& it) {
    return it.stat().value_or(FileInfo()).is_directory;
  };
  if (is_folder(folder)) return zero_in(folder, folder.fs().names(folder.path()));
  for (const std::string& name : directory.fs().names(directory.path())) {
    if (!is_folder(directory / name) || !is_zero_tag(directory / name)) continue;
    throw CorruptionError(
        formatted("{} is missing, which the file 'latest' names. To take another "
                  "tag, pass its folder",
                  folder.quoted()));
  }
  return std::nullopt;
}

bool is_zero_tag(const Location& folder) {
  return std::ranges::any_of(folder.fs().names(folder.path()), is_of_zero);
}

std::vector<Part> find_sliced(const Location& directory, const std::vector<std::string>& files) {
  std::vector<Part> parts;
  for (const auto& [stem, key] : {std::pair("model", "model"), {"optim", "optimizer"}}) {
    const std::string prefix = formatted("{}{}", stem, kWorldSize);
    const auto is_its = [&](std::string_view it) {
      return it.starts_with(prefix) && it.ends_with(".pt");
    };
    const auto first = std::ranges::find_if(files, is_its);
    if (first == files.end()) break;
    const int64_t count = number_after(*first, kWorldSize).value_or(0);
    std::vector<Location> found = files_by_rank(directory, files, is_its, count);
    if (!found.empty()) parts.push_back({Format::kSliced, std::move(found), {}, key});
  }
  return parts;
}

}  // namespace torchcairn
