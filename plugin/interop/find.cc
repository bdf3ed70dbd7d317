#include "interop/find.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "format/receipts.h"
#include "interop/file_source.h"
#include "interop/hub/configs.h"
#include "interop/hub/names.h"
#include "interop/rank_files.h"
#include "interop/safetensors/header.h"
#include "interop/tensorflow/bundle.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

bool is_file(const Location& location) {
  const std::optional<FileInfo> info = location.stat();
  return info && !info->is_directory;
}

Part part_in_file(const Location& file) {
  Part part{format_of_file(file), {file}};
  if (!hub::is_index(file.name())) return part;
  part.index = file;
  part.files.clear();
  std::set<std::string> shards;
  for (const auto& [name, shard] : safetensors::read_index(file)) shards.insert(shard);
  for (const std::string& shard : shards) {
    if (!is_relative_name(shard)) {
      throw CorruptionError(
          formatted("{} names {}, which is outside its directory", file.quoted(), quote(shard)));
    }
    part.files.push_back(file.directory() / shard);
  }
  return part;
}

std::string quoted_names(std::vector<std::string> names) {
  for (std::string& name : names) name = quote(name);
  return join_first(names, 8);
}

// A directory's sorted entries.
class Listing {
 public:
  explicit Listing(Location directory) : directory_(std::move(directory)) {
    for (FileInfo& entry : directory_.list())
      (entry.is_directory ? folders_ : files_).insert(std::move(entry.name));
  }

  bool has(std::string_view file) const { return files_.contains(file); }
  const std::set<std::string, std::less<>>& folders() const { return folders_; }

  std::vector<std::string> files_that(const auto& passes) const {
    std::vector<std::string> names;
    std::ranges::copy_if(files_, std::back_inserter(names), [&](std::string_view name) {
      return !name.starts_with('.') && passes(name);
    });
    return names;
  }

  std::vector<std::string> files_ending(std::string_view suffix) const {
    return files_that([&](std::string_view name) { return name.ends_with(suffix); });
  }

  // From DCP or from a Hugging Face library.
  std::optional<Part> pytorch_state() const {
    if (has(".metadata")) return Part{Format::kDistributed, {directory_ / ".metadata"}};
    const auto by_rank = files_that([](std::string_view name) {
      return name.starts_with("__") && name.ends_with(".metadata");
    });
    if (!by_rank.empty()) return part_of(Format::kDistributed, by_rank);
    if (const std::optional<std::string> name = usual_weights())
      return part_in_file(directory_ / *name);
    if (const auto slices = files_that(hub::is_rank_file); !slices.empty())
      return part_of(Format::kSafetensors, slices);
    if (const std::optional<std::string> name = other_weights())
      return part_in_file(directory_ / *name);
    return std::nullopt;
  }

  std::optional<Part> tensorflow_state() const {
    if (const Location index = directory_ / "variables/variables.index"; is_file(index))
      return Part{Format::kTensorFlow, {index}};
    const std::string latest = latest_prefix();
    if (!latest.empty() && !has(tf::index_name(latest))) {
      throw NotFoundError(
          formatted("{} lacks its latest TensorFlow checkpoint, {}. Name another prefix",
                    directory_.quoted(), quote(latest)));
    }
    const auto name =
        latest.empty() ? only(files_ending(tf::kIndexSuffix)) : tf::index_name(latest);
    return name ? std::optional(part_of(Format::kTensorFlow, {*name})) : std::nullopt;
  }

  // The file or the folder that a trainer keeps the object of this name in.
  std::optional<Part> object_state(const std::string& name) const {
    if (!hub::is_state_stem(name) && !hub::is_numbered_module(name)) return std::nullopt;
    for (const char* suffix : {".safetensors", ".pt", ".pth", ".bin", ".pkl"}) {
      if (has(name + suffix)) return part_in_file(directory_ / (name + suffix));
    }
    return folders_.contains(name) ? Listing(directory_ / name).pytorch_state() : std::nullopt;
  }

 private:
  Part part_of(Format format, const std::vector<std::string>& names) const {
    Part part{format};
    for (const std::string& name : names) part.files.push_back(directory_ / name);
    return part;
  }

  std::optional<std::string> only(const std::vector<std::string>& names) const {
    if (names.size() <= 1) return names.empty() ? std::nullopt : std::optional(names[0]);
    throw NotFoundError(formatted("{} holds several checkpoints: {}. Name one of them",
                                  directory_.quoted(), quoted_names(names)));
  }

  std::optional<std::string> usual_weights() const {
    const auto is_whole = [](std::string_view it) {
      return hub::is_index(it) || (it.ends_with(safetensors::kSuffix) && !hub::is_shard(it));
    };
    if (has(hub::kConfig) && files_that(is_whole).size() > 1) {
      std::string named = hub::named_weights(read_description(directory_ / hub::kConfig));
      if (has(named)) return named;
    }
    for (const std::string_view name : hub::usual_weights()) {
      if (!has(name)) continue;
      const std::string rival = hub::is_index(name)
                                    ? std::string(name.substr(0, name.find(".index.")))
                                    : formatted("{}.index.json", name);
      if (has(rival)) {
        log_warning(formatted("{} has both {} and {}. Reading the first, as its library does",
                              directory_.quoted(), quote(name), quote(rival)));
      }
      return std::string(name);
    }
    return std::nullopt;
  }

  // A variant, such as "model.fp16.safetensors", or a name of the user's own.
  std::optional<std::string> other_weights() const {
    const std::vector<std::string> indexes = files_that(hub::is_index);
    if (indexes.size() == 1 && indexes[0].ends_with(safetensors::kIndexSuffix)) return indexes[0];
    for (const std::string_view suffix : {safetensors::kSuffix, std::string_view(".bin")}) {
      const auto is_tensors = [&](std::string_view name) {
        return name.ends_with(suffix) && (suffix == safetensors::kSuffix || hub::is_weights(name));
      };
      const auto whole = files_that([&](std::string_view name) {
        return hub::is_index(name) ? name.find(suffix) != std::string_view::npos
                                   : is_tensors(name) && !hub::is_shard(name);
      });
      if (!whole.empty()) return only(whole);
      if (const auto shards = files_that(is_tensors); !shards.empty()) {
        throw CorruptionError(formatted("{} holds shards such as {}, but their index is missing",
                                        directory_.quoted(), quote(shards[0])));
      }
    }
    return std::nullopt;
  }

  // From TensorFlow's file "checkpoint". Its directory may have moved.
  std::string latest_prefix() const {
    constexpr std::string_view kField = "model_checkpoint_path:";
    if (!has("checkpoint")) return "";
    const std::string text = read_range(*(directory_ / "checkpoint").open(), 0, 8192);
    const std::vector<std::string_view> parts = split(text, '"');
    if (parts.size() < 3 || parts[0].find(kField) == std::string::npos) return "";
    return std::string(parts[1].substr(parts[1].find_last_of("/\\") + 1));
  }

  Location directory_;
  std::set<std::string, std::less<>> files_;
  std::set<std::string, std::less<>> folders_;
};

std::set<std::string> top_names(const std::vector<std::string>& keys) {
  std::set<std::string> names;
  for (const std::string& key : keys) names.insert(key.substr(0, key.find('.')));
  return names;
}

// Ranks' files that hold "model" and "optimizer".
std::optional<Found> found_by_rank(const Location& directory, const Listing& listing,
                                   const std::vector<std::string>& wanted) {
  const std::vector<std::string> files = listing.files_ending("");
  const std::set<std::string> names = top_names(wanted);
  if (std::vector<Part> parts = find_sliced(directory, files); !parts.empty()) {
    if (!wanted.empty() && !names.contains("optimizer")) parts.resize(1);
    const bool has_configuration = listing.folders().contains("huggingface");
    return Found{std::move(parts), has_configuration ? directory / "huggingface" : directory};
  }
  // Under ZeRO an adapter has other names than in its own file, which is the one to serve.
  if (listing.has(hub::kAdapterConfig) && !names.contains("optimizer")) return std::nullopt;
  std::optional<Part> zero = find_zero(directory, files);
  if (!zero) return std::nullopt;
  Found found{{std::move(*zero)}, directory};
  for (const std::string& name : names) {
    std::optional<Part> part = name == "optimizer" ? std::nullopt : listing.object_state(name);
    if (part) found.parts.emplace_back(std::move(*part)).key = name;
  }
  return found;
}

std::vector<Part> with_wanted_objects(Part weights, const Listing& listing,
                                      const std::vector<std::string>& wanted) {
  const std::set<std::string> names = top_names(wanted);
  std::vector<Part> parts = {std::move(weights)};
  for (const std::string& name : names) {
    std::optional<Part> part = listing.object_state(name);
    if (!part) continue;
    part->key = name;
    parts[0].key = "model";
    parts.push_back(std::move(*part));
  }
  if (parts.size() > 1 && !names.contains("model")) parts.erase(parts.begin());
  return parts;
}

std::vector<Part> parts_of_pipeline(const Location& directory, const Listing& listing) {
  std::vector<Part> parts;
  for (const std::string& name : listing.folders()) {
    if (std::optional<Part> part = Listing(directory / name).pytorch_state())
      parts.emplace_back(std::move(*part)).key = name;
  }
  return parts;
}

std::string hint_about(const Location& directory, const Listing& listing) {
  if (listing.has(kPickleName)) return unpacked_hint(directory);
  for (const std::string& name : listing.folders() | std::views::take(3)) {
    if (is_file(directory / name / kPickleName)) return unpacked_hint(directory / name);
  }
  if (!listing.files_ending(".distcp").empty())
    return ", and its .distcp files have no .metadata. Their save did not finish";
  std::vector<std::string> inside = listing.files_that([](std::string_view name) {
    return std::ranges::any_of(
        std::array{".pt", ".pt2", ".pth", ".bin", ".ckpt", ".npz", ".pth.tar"},
        [&](const char* suffix) { return name.ends_with(suffix); });
  });
  for (const std::string& name : listing.folders()) {
    if (!name.starts_with('.')) inside.push_back(name + "/");
  }
  return inside.empty() ? "" : ". Name something in it, such as " + quoted_names(inside);
}

// For a directory without a manifest.
Found find_checkpoint_in(const Location& directory, const std::vector<std::string>& wanted) {
  const Listing listing(directory);
  const auto fail = [&](const std::string& hint) {
    return NotFoundError(formatted("{} is not a checkpoint: it has no {}{}", directory.quoted(),
                                   kManifestName, hint));
  };
  const auto is_ours = [](std::string_view name) { return save_id_of(name).has_value(); };
  if (!listing.files_that(is_ours).empty() || std::ranges::any_of(listing.folders(), is_ours))
    throw fail(". A save to it is under way or was interrupted");
  // A pipeline may have all its models in one file too, under other names.
  if (listing.has(hub::kPipelineIndex)) {
    if (std::vector<Part> parts = parts_of_pipeline(directory, listing); !parts.empty())
      return {std::move(parts), directory};
  }
  if (std::optional<Found> found = found_by_rank(directory, listing, wanted)) return *found;
  std::optional<Part> part = listing.pytorch_state();
  // Where DCP puts the ranks' slices when it is to join them, and where Accelerate has it save.
  for (const char* folder : {"sharded", "pytorch_model_fsdp_0"}) {
    if (!part && listing.folders().contains(folder))
      part = Listing(directory / folder).pytorch_state();
  }
  if (part) return {with_wanted_objects(std::move(*part), listing, wanted), directory};
  part = listing.tensorflow_state();
  if (part) return {{std::move(*part)}, directory};
  throw fail(hint_about(directory, listing));
}

}  // namespace

Found find_checkpoint(const Location& location, const std::vector<std::string>& wanted) {
  // First, since an object store takes several requests to tell that something is a directory.
  if (has_manifest(location)) return {{{Format::kTorchcairn, {location}}}};
  const std::optional<FileInfo> info = location.stat();
  if (info && !info->is_directory) {
    if (!hub::is_rank_file(location.name())) return {{part_in_file(location)}};
    throw FormatError(
        location.quoted() +
        " has only one rank's slices of the tensors. Pass the directory that it is in");
  }
  try {
    if (info) return find_checkpoint_in(location, wanted);
    throw NotFoundError(
        formatted("there is no checkpoint at {}: the path does not exist", location.quoted()));
  } catch (const NotFoundError&) {
    const std::optional<Location> parent = location.parent();
    const Location index = parent.value_or(location) / tf::index_name(location.name());
    if (!parent || !is_file(index)) throw;
    return {{{Format::kTensorFlow, {index}}}};
  }
}

bool is_separate_checkpoint(const Location& folder) {
  return folder.name().starts_with("checkpoint") || is_file(folder / kManifestName);
}

}  // namespace torchcairn
