// The string forms of meshes and layouts: torchcairn's own, and those of TensorFlow's DTensor.
#include <algorithm>

#include "base/text.h"
#include "torchcairn/errors.h"
#include "torchcairn/layout.h"

namespace torchcairn {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::string_view unpadded(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

bool consume(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::vector<std::string_view> comma_separated(std::string_view text) {
  if (unpadded(text).empty()) return {};
  std::vector<std::string_view> parts = split(text, ',');
  std::ranges::transform(parts, parts.begin(), unpadded);
  return parts;
}

std::vector<int64_t> parse_numbers(std::string_view text) {
  std::vector<int64_t> numbers;
  for (const std::string_view part : comma_separated(text)) {
    const std::optional<int64_t> number = parse_int(part);
    if (!number) throw InvalidArgumentError(quote(part) + " is not a number");
    numbers.push_back(*number);
  }
  return numbers;
}

Mesh parse_mesh_parts(std::string_view dimensions, std::string_view ranks) {
  std::vector<std::string> names;
  Shape sizes;
  for (const std::string_view dimension : comma_separated(dimensions)) {
    const std::vector<std::string_view> sides = split(dimension, '=');
    const std::optional<int64_t> size = parse_int(unpadded(sides.back()));
    if (sides.size() != 2 || !size) {
      throw InvalidArgumentError(quote(dimension) + " is not a mesh dimension such as 'dp=2'");
    }
    names.emplace_back(unpadded(sides[0]));
    sizes.push_back(*size);
  }
  return {names, sizes, parse_numbers(ranks)};
}

// name|x=2,y=2|global ids|local ids|local devices[|...], or name|x=2|*CPU.
Mesh parse_tensorflow_mesh(std::string_view text) {
  const std::vector<std::string_view> fields = split(text, '|');
  const bool shorthand = fields.size() == 3 && fields[2].starts_with('*');
  if (!shorthand && (fields.size() < 5 || fields.size() > 7 || fields[2].empty())) {
    throw InvalidArgumentError(quote(text) + " is not a TensorFlow mesh such as 'm|x=2|*CPU'");
  }
  return parse_mesh_parts(fields[1], shorthand ? "" : fields[2]);
}

// One spec for each tensor axis, then " mesh:" and the mesh.
Layout parse_tensorflow_layout(std::string_view text) {
  const size_t at = text.find(" mesh:");
  if (at == kNowhere) throw InvalidArgumentError("a TensorFlow layout needs ' mesh:' and a mesh");
  const Mesh mesh = Mesh::parse(text.substr(at + 6));
  std::vector<std::string_view> specs = comma_separated(text.substr(0, at));
  if (!specs.empty() && specs.back().empty()) specs.pop_back();
  if (specs.size() == 1 && specs[0] == "scalar") specs.clear();

  std::vector<Placement> placements(mesh.names().size(), Placement::replicate());
  for (int64_t axis = 0; axis < std::ssize(specs); ++axis) {
    if (specs[axis] == "unsharded") continue;
    const auto name = std::ranges::find(mesh.names(), specs[axis]);
    if (name == mesh.names().end() || placements[name - mesh.names().begin()].axis) {
      throw InvalidArgumentError(formatted(
          "the sharding spec {} is neither 'unsharded' nor an unused dimension of the mesh {}",
          quote(specs[axis]), mesh.to_string()));
    }
    placements[name - mesh.names().begin()] = Placement::shard(axis);
  }
  return {mesh, placements};
}

// Reads the first placement of `text`, and removes it.
Placement consume_placement(std::string_view& text) {
  if (consume(text, "Replicate()") || consume(text, "Replicate")) return Placement::replicate();
  if (text.starts_with("Partial")) {
    throw InvalidArgumentError("a Partial tensor holds unreduced values; reduce it first");
  }
  const std::string_view original = text;
  const bool strided = consume(text, "StridedShard(");
  const size_t close = strided || consume(text, "Shard(") ? text.find(')') : kNowhere;
  const auto numbers = parse_numbers(close == kNowhere ? "" : text.substr(0, close));
  if (numbers.size() != (strided ? 2 : 1)) {
    throw InvalidArgumentError(formatted(
        "expected Replicate, Shard(axis) or StridedShard(axis, factor) at {}", quote(original)));
  }
  text.remove_prefix(close + 1);
  return strided ? Placement::strided_shard(numbers[0], numbers[1]) : Placement::shard(numbers[0]);
}

std::string placement_text(const Placement& placement) {
  if (!placement.axis) return "Replicate";
  if (placement.split_factor == 1) return formatted("Shard({})", *placement.axis);
  return formatted("StridedShard({}, {})", *placement.axis, placement.split_factor);
}

}  // namespace

Mesh Mesh::parse(std::string_view text) {
  if (text == "empty_mesh" || (text.starts_with("/job:") && text.find('=') == kNowhere)) {
    return {{}, {}};  // One device.
  }
  if (text.find('|') != kNowhere) return parse_tensorflow_mesh(text);
  const size_t at = text.find('@');
  return parse_mesh_parts(text.substr(0, at), at == kNowhere ? "" : text.substr(at + 1));
}

std::string Mesh::to_string() const {
  std::vector<std::string> dimensions;
  for (size_t i = 0; i < names_.size(); ++i)
    dimensions.push_back(formatted("{}={}", names_[i], sizes_[i]));
  const bool counts_up = std::ranges::is_sorted(ranks_) && ranks_.back() == std::ssize(ranks_) - 1;
  return join(dimensions, ",") + (counts_up ? "" : "@" + join(ranks_, ","));
}

Layout Layout::parse(std::string_view text) {
  if (text == "empty_layout") return {Mesh({}, {}), {}};
  if (consume(text, "sharding_specs:") || consume(text, "parted:") ||
      consume(text, "maximal:true,")) {
    return parse_tensorflow_layout(text);
  }
  const size_t at = text.find("] on");
  if (!text.starts_with('[') || at == kNowhere) {
    throw InvalidArgumentError(quote(text) +
                               " is not a layout such as '[Shard(0), Replicate] on dp=2,tp=2'");
  }
  std::vector<Placement> placements;
  for (std::string_view rest = unpadded(text.substr(1, at - 1)); !rest.empty();
       rest = unpadded(rest)) {
    if (!placements.empty() && !consume(rest, ",")) {
      throw InvalidArgumentError("expected a comma at " + quote(rest));
    }
    rest = unpadded(rest);
    placements.push_back(consume_placement(rest));
  }
  return {Mesh::parse(unpadded(text.substr(at + 4))), placements};
}

std::string Layout::to_string() const {
  std::vector<std::string> parts;
  std::ranges::transform(placements_, std::back_inserter(parts), placement_text);
  return formatted("[{}] on {}", join(parts, ", "), mesh_.to_string());
}

}  // namespace torchcairn
