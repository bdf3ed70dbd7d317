#include "run/naming.h"

#include <array>
#include <set>

#include "base/text.h"
#include "format/receipts.h"

namespace torchcairn {
namespace {

constexpr std::string_view kLightningSuffix = ".ckpt";

// "checkpoint-" for "checkpoint-500". Nothing if the name ends in no number.
std::optional<std::string_view> before_number(std::string_view name) {
  const size_t size = name.find_last_not_of("0123456789") + 1;
  return size == name.size() ? std::nullopt : std::optional(name.substr(0, size));
}

// The numbers of "gpt2" and of "model_3" count something else.
bool counts_steps(std::string_view prefix) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"checkpoint", "ckpt", "step", "global_step", "epoch", "iter", "iteration"});
  return std::ranges::count(kWords, prefix.substr(0, prefix.find_last_not_of("-_=") + 1)) > 0;
}

}  // namespace

std::string Position::directory_name() const {
  return recovery ? formatted("recovery-{}-{}", recovery->epoch, recovery->batch)
                  : std::to_string(step);
}

std::optional<Position> Position::of_directory(std::string_view name) {
  // A run can have thousands of steps, and the general way splits and formats each name.
  if (!name.empty() && name[0] >= '1' && name[0] <= '9') {
    const std::optional<int64_t> step = parse_int(name);
    return step ? std::optional(Position{*step}) : std::nullopt;
  }
  const std::vector<std::string_view> parts = split(name, '-');
  Position position{parse_int(parts.back()).value_or(0)};
  if (parts.size() == 3) {
    const int64_t epoch = parse_int(parts[1]).value_or(0);
    position = {epoch - 1, Recovery{epoch, position.step}};
  }
  return position.directory_name() == name ? std::optional(position) : std::nullopt;
}

std::string Position::name_on_nodes(std::string_view save_id) const {
  return formatted("{}{}.{}", recovery ? formatted("{}.", step) : "", directory_name(), save_id);
}

std::optional<Position> Position::of_name_on_nodes(std::string_view name) {
  const std::vector<std::string_view> parts = split(name, '.');
  if (parts.size() < 2 || !is_save_id(parts.back())) return std::nullopt;
  Position position = of_directory(parts[parts.size() - 2]).value_or(Position());
  position.step = parse_int(parts[0]).value_or(0);
  return position.name_on_nodes(parts.back()) == name ? std::optional(position) : std::nullopt;
}

std::string Position::to_string() const {
  return recovery ? formatted("epoch {}, batch {}", recovery->epoch, recovery->batch)
                  : formatted("step {}", step);
}

std::vector<Naming> Naming::guesses_for(std::span<const std::string> names) {
  std::set<std::string_view> prefixes;
  bool has_suffix = false;
  for (const std::string& name : names) {
    has_suffix |= name.ends_with(kLightningSuffix);
    const std::optional<std::string_view> prefix = before_number(name);
    if (prefix && (prefix->empty() ? !Position::of_directory(name) : counts_steps(*prefix)))
      prefixes.insert(*prefix);
  }
  std::vector<Naming> found;
  for (const std::string_view prefix : prefixes) found.emplace_back(std::string(prefix));
  if (has_suffix) found.emplace_back(std::nullopt, std::string(kLightningSuffix));
  for (Naming& naming : found) naming.is_guess_ = true;
  return found;
}

std::optional<Naming> Naming::loosest_in(const Location& directory) {
  std::set<std::optional<std::string>> prefixes;
  std::set<std::string> suffixes;
  for (const FileInfo& file : directory.list()) {
    if (!file.is_directory || !has_manifest(directory / file.name)) continue;
    prefixes.emplace(before_number(file.name));
    suffixes.insert(file.name.substr(std::min(file.name.rfind('.'), file.name.size())));
  }
  if (prefixes.empty()) return std::nullopt;
  if (prefixes.size() == 1 && *prefixes.begin()) return Naming(*prefixes.begin());
  return Naming(std::nullopt, suffixes.size() == 1 ? *suffixes.begin() : "");
}

std::optional<Position> Naming::position_of(std::string_view name) const {
  if (is_own_) return Position::of_directory(name);
  if (!name.ends_with(suffix_)) return std::nullopt;
  if (!prefix_) return Position();
  name.remove_suffix(suffix_.size());
  if (!name.starts_with(*prefix_)) return std::nullopt;
  name.remove_prefix(prefix_->size());
  const std::optional<int64_t> number = before_number(name) == "" ? parse_int(name) : std::nullopt;
  return number ? std::optional(Position{*number}) : std::nullopt;
}

std::string Naming::name_of(const Position& position) const {
  return formatted("{}{}{}", prefix_.value_or(""), position.directory_name(), suffix_);
}

bool has_checkpoint_ending(std::string_view name) {
  constexpr std::array kEndings = {".safetensors", ".pt",     ".pth",     ".pth.tar",
                                   ".ckpt",        ".distcp", "model.bin"};
  return !save_id_of(name) &&
         std::ranges::any_of(kEndings, [&](const char* end) { return name.ends_with(end); });
}

}  // namespace torchcairn
