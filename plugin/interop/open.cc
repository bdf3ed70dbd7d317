#include "interop/open.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "checkpoint/native_source.h"
#include "format/names.h"
#include "interop/safetensors/header.h"
#include "interop/safetensors/safetensors.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/table.h"
#include "interop/tensorflow/tensorflow.h"
#include "manager/history.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// In the order of Format.
constexpr auto kFormatNames =
    std::to_array<std::string_view>({"torchcairn", "safetensors", "tf", "torch", "dcp"});

constexpr std::string_view kZipMagic = "PK\3\4";
// The number that a torch.save file from before the zip format starts with, pickled.
constexpr std::string_view kLegacyTorchMagic = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

struct Found {
  Format format{};
  Location entry;  // What to read first.
  std::optional<Location> directory{};
};

bool is_file(const Location& location) {
  const std::optional<FileInfo> info = location.stat();
  return info && !info->is_directory;
}

Format format_of_file(const Location& location) {
  const std::string name = location.name();
  if (name == kManifestName || save_id_of(name)) {
    throw FormatError(
        location.quoted() +
        " is a file, but a checkpoint is a directory. Pass the directory that it is in");
  }
  const std::unique_ptr<ReadableFile> file = location.open();
  const std::string start = read_range(*file, 0, 64);
  if (start.starts_with("version https://git-lfs"))
    throw FormatError(location.quoted() +
                      " is a Git LFS pointer. Fetch the file with git lfs pull");
  if (name.ends_with(safetensors::kIndexSuffix)) return Format::kSafetensors;
  // safetensors starts with a 64-bit length, whose upper half is zero, and then a JSON object.
  if (start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5))
    return Format::kSafetensors;
  if (start.starts_with(kZipMagic) ||
      (start.starts_with('\x80') && start.find(kLegacyTorchMagic) != std::string::npos)) {
    return Format::kTorch;
  }
  // Otherwise trust the suffix, so that the format's own reader explains any damage.
  if (name.ends_with(safetensors::kSuffix)) return Format::kSafetensors;
  if (name.ends_with(tf::kIndexSuffix)) return Format::kTensorFlow;

  std::string hint;
  if (name.find(".data-") != std::string::npos) {
    hint = ". For a TensorFlow checkpoint, pass the prefix, which is the path up to '.data-'";
  } else if (name == ".metadata" || name.ends_with(".distcp") || name == "saved_model.pb") {
    hint = ". Pass the directory that it is in";
  } else if (ends_like_table(
                 read_range(*file, file->size() - std::min<uint64_t>(file->size(), 8), 8))) {
    hint = ". It looks like a TensorFlow checkpoint in the first format, or a renamed index";
  } else if (start.starts_with("\x89HDF")) {
    hint = ". It is an HDF5 file. Load it with Keras and write it with tf.train.Checkpoint";
  } else if (start.starts_with('\x80')) {
    hint = ". It looks like a pickle, but not one from torch.save";
  }
  throw FormatError(formatted("{} is {} file, and not a checkpoint in a known format{}",
                              location.quoted(), file->size() == 0 ? "an empty" : "a", hint));
}

// The one entry with the suffix, or the one that is called `usual`.
std::optional<Location> only_file(const Location& directory, const std::vector<FileInfo>& entries,
                                  std::string_view suffix, std::string_view usual) {
  std::vector<std::string> names;
  for (const FileInfo& entry : entries) {
    if (entry.is_directory || entry.name.starts_with('.') || !entry.name.ends_with(suffix))
      continue;
    if (entry.name == std::string(usual).append(suffix)) return directory / entry.name;
    names.push_back(entry.name);
  }
  if (names.empty()) return std::nullopt;
  std::ranges::sort(names);
  const bool is_shard = suffix == safetensors::kSuffix &&
                        names[0].find("-of-0") != std::string::npos &&
                        names[0].find("-of-00001.") == std::string::npos;
  if (is_shard) {
    throw CorruptionError(formatted("{} holds shards such as {}, but their index is missing",
                                    directory.quoted(), quote(names[0])));
  }
  if (names.size() == 1) return directory / names[0];
  for (std::string& name : names) name = quote(name);
  throw NotFoundError(formatted("{} holds several checkpoints: {}. Name one of them",
                                directory.quoted(), join_first(names, 5)));
}

// The name of the latest prefix, from TensorFlow's file "checkpoint". Its directory may have moved.
std::string latest_prefix(const Location& directory) {
  constexpr std::string_view kField = "model_checkpoint_path:";
  if (!is_file(directory / "checkpoint")) return "";
  const std::string text = read_range(*(directory / "checkpoint").open(), 0, 8192);
  const std::vector<std::string_view> parts = split(text, '"');
  if (parts.size() < 3 || parts[0].find(kField) == std::string::npos) return "";
  return std::string(parts[1].substr(parts[1].find_last_of("/\\") + 1));
}

// For a directory without a manifest.
Found find_checkpoint_in(const Location& directory) {
  const std::vector<FileInfo> entries = directory.list();
  const auto fail = [&](const std::string& hint) {
    return NotFoundError(formatted("{} is not a checkpoint: it has no {}{}", directory.quoted(),
                                   kManifestName, hint));
  };
  const auto has = [&](std::string_view name) {
    return std::ranges::find(entries, name, &FileInfo::name) != entries.end();
  };
  if (std::ranges::any_of(
          entries, [](const FileInfo& entry) { return save_id_of(entry.name).has_value(); })) {
    throw fail(". A save to it is under way or was interrupted");
  }
  if (const auto latest = History::survey(directory).latest_step()) {
    throw fail(formatted(". It is a manager's run: open it with Manager, or name a step such as {}",
                         (directory / std::to_string(*latest)).quoted()));
  }
  if (has(".metadata")) return {Format::kDistributed, directory};
  for (const std::string_view suffix : {safetensors::kIndexSuffix, safetensors::kSuffix}) {
    if (const auto file = only_file(directory, entries, suffix, "model"))
      return {format_of_file(*file), *file, directory};
  }
  if (const Location index = directory / "variables/variables.index"; is_file(index))
    return {Format::kTensorFlow, index};
  const std::string latest = latest_prefix(directory);
  if (!latest.empty() && !has(tf::index_name(latest))) {
    throw NotFoundError(
        formatted("{} lacks its latest TensorFlow checkpoint, {}. Name another prefix",
                  directory.quoted(), quote(latest)));
  }
  if (const auto index = only_file(directory, entries, tf::kIndexSuffix, latest))
    return {Format::kTensorFlow, *index};

  if (has("pytorch_model.bin")) throw fail(". Pass its file 'pytorch_model.bin'");
  const bool has_shards = std::ranges::any_of(
      entries, [](const FileInfo& entry) { return entry.name.ends_with(".distcp"); });
  throw fail(has_shards ? ", and its .distcp files have no .metadata. Their save did not finish"
                        : "");
}

Found find_checkpoint(const Location& location) {
  const std::optional<FileInfo> info = location.stat();
  if (info && !info->is_directory) return {format_of_file(location), location};
  if (info && (location / kManifestName).stat()) return {Format::kTorchcairn, location};
  try {
    if (info) return find_checkpoint_in(location);
    throw NotFoundError(
        formatted("there is no checkpoint at {}: the path does not exist", location.quoted()));
  } catch (const NotFoundError&) {
    const std::optional<Location> parent = location.parent();
    const Location index = parent.value_or(location) / tf::index_name(location.name());
    if (!parent || !is_file(index)) throw;
    return {Format::kTensorFlow, index};
  }
}

}  // namespace

std::string_view format_name(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

std::optional<Format> format_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end()) return std::nullopt;
  return static_cast<Format>(found - kFormatNames.begin());
}

Format format_of(const std::string& path) {
  return find_checkpoint(Location::resolve(path)).format;
}

bool has_checksums(const std::string& path) {
  const Found found = find_checkpoint(Location::resolve(path));
  if (found.format != Format::kTorch) return found.format != Format::kSafetensors;
  return read_range(*found.entry.open(), 0, kZipMagic.size()) == kZipMagic;
}

SourceOpener latest_opener_for(std::string path) {
  return [path = std::move(path)] {
    const Location location = Location::resolve(path);
    const std::optional<Position> latest = History::survey_if_run(location).to_read();
    return open_source(latest ? (location / latest->directory_name()).path() : path);
  };
}

std::shared_ptr<Source> open_source(const std::string& path) {
  const Found found = find_checkpoint(Location::resolve(path));
  if (found.format == Format::kTorchcairn) return std::make_shared<NativeSource>(found.entry);
  if (found.format == Format::kSafetensors) return open_safetensors(found.entry, found.directory);
  if (found.format == Format::kTensorFlow) return open_tensorflow(found.entry);
  throw UnsupportedError(formatted(
      "{} is a {}, which only the Python package reads. Convert it with `torchcairn convert`",
      found.entry.quoted(),
      found.format == Format::kTorch ? "torch.save file"
                                     : "torch.distributed.checkpoint directory"));
}

}  // namespace torchcairn
