#include "interop/formats.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "format/names.h"
#include "interop/archives/saved.h"
#include "interop/file_source.h"
#include "interop/hub/names.h"
#include "interop/safetensors/header.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/table.h"
#include "storage/lfs_pointer.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// In the order of Format.
constexpr auto kFormatNames =
    std::to_array<std::string_view>({"torchcairn", "safetensors", "tf", "torch", "dcp", "npz",
                                     "torchscript", "pt2", "deepspeed", "verl"});

Format format_of_zip(const Location& location) {
  using Kind = archives::Archive::Kind;
  FileSet files(location.fs().traits());
  const uint32_t file = files.add(location);
  const Kind kind =
      naming_damage(location, [&] { return archives::Archive::in(files, file).kind(); });
  if (kind == Kind::kNumpy) return Format::kNumpy;
  if (kind == Kind::kScript) return Format::kScript;
  return kind == Kind::kExported ? Format::kExported : Format::kTorch;
}

}  // namespace

std::string_view format_name(Format format) { return kFormatNames.at(static_cast<size_t>(format)); }

std::optional<Format> format_named(std::string_view name) {
  const auto* found = std::ranges::find(kFormatNames, name);
  if (found == kFormatNames.end()) return std::nullopt;
  return static_cast<Format>(found - kFormatNames.begin());
}

Format format_of_file(const Location& location) {
  const std::string name = location.name();
  if (name == kManifestName || save_id_of(name)) {
    throw FormatError(
        location.quoted() +
        " is a file, but a checkpoint is a directory. Pass the directory that it is in");
  }
  const std::unique_ptr<ReadableFile> file = location.open();
  const std::string start = read_range(*file, 0, 1024);
  refuse_lfs_pointer(location, *file);
  if (hub::is_index(name))
    return name.find(".bin.") == std::string::npos ? Format::kSafetensors : Format::kTorch;
  // safetensors starts with a 64-bit length, whose upper half is zero, and then a JSON object.
  if (start.size() > 8 && start.substr(4, 5) == std::string_view("\0\0\0\0{", 5))
    return Format::kSafetensors;
  if (start.starts_with(zip::kMagic)) return format_of_zip(location);
  if (start.starts_with('\x80') && start.find(archives::kOldTorchMagic) < 64) return Format::kTorch;
  // Otherwise trust the suffix, so that the format's own reader explains any damage.
  if (name.ends_with(safetensors::kSuffix)) return Format::kSafetensors;
  if (name.ends_with(tf::kIndexSuffix)) return Format::kTensorFlow;

  std::string hint;
  if (name.find(".data-") != std::string::npos) {
    hint = ". For a TensorFlow checkpoint, pass the prefix, which is the path up to '.data-'";
  } else if (name.ends_with(".metadata") || name.ends_with(".distcp") || name == "saved_model.pb") {
    hint = ". Pass the directory that it is in";
  } else if (ends_like_table(
                 read_range(*file, file->size() - std::min<uint64_t>(file->size(), 8), 8))) {
    hint = ". It looks like a TensorFlow checkpoint in the first format, or a renamed index";
  } else if (start.starts_with("\x89HDF")) {
    hint = ". It is an HDF5 file. Load it with Keras and write it with tf.train.Checkpoint";
  } else if (start.starts_with("\x93NUMPY")) {
    hint = ". It is a single NumPy array, which has no key. Write it with numpy.savez";
  } else if (name == kPickleName) {
    hint = unpacked_hint(location.directory());
  } else if (start.starts_with('\x80')) {
    hint = ". It looks like a pickle, but not one from torch.save";
  }
  throw FormatError(formatted("{} is {} file, and not a checkpoint in a known format{}",
                              location.quoted(), file->size() == 0 ? "an empty" : "a", hint));
}

std::string unpacked_hint(const Location& folder) {
  return formatted(
      ". {} is the inside of a torch.save file, which a download has unpacked. Fetch the file "
      "again, or pack that folder with `zip -0 -r` from the directory above it",
      folder.quoted());
}

bool file_has_checksums(const Location& file, Format format) {
  if (format != Format::kTorch) return format != Format::kSafetensors;
  return read_range(*file.open(), 0, zip::kMagic.size()) == zip::kMagic;
}

}  // namespace torchcairn
