// The names in a checkpoint's directory. torchcairn deletes only names of these forms.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace torchcairn {

constexpr std::string_view kManifestName = "manifest.pb";

// Random, apart from the hexadecimal digits of `prefix`.
std::string new_save_id(std::string_view prefix = "");
bool is_save_id(std::string_view text);

std::string marker_name(std::string_view save_id);
// What a marker or a manifest is renamed to, so that whoever finds the save's files may remove
// them.
std::string tombstone_name(std::string_view save_id);
constexpr std::string_view kDataSuffix = ".safetensors";
// Beside a model's own files, where servers take every *.safetensors for its weights.
constexpr std::string_view kHiddenDataSuffix = ".data";
std::string data_file_name(std::string_view save_id, int rank, size_t number,
                           std::string_view suffix = kDataSuffix);
std::string assets_name(std::string_view save_id);

// Whether the file is a marker or a tombstone.
bool is_mark(std::string_view name);

// Orders what is put under one name on an object store. It is the time in microseconds, so that it
// does not start again after a deletion, but always above `highest`.
uint64_t revision_after(uint64_t highest);

// How late a request can take effect: S3 refuses a signature that is older.
constexpr double kLifeOfRequest = 15 * 60;

constexpr std::string_view kReceiptPrefix = "commit-";

// The name of a manifest's copy on an object store. See format/receipts.h.
struct Receipt {
  uint64_t revision = 0;
  std::string save_id;

  static std::optional<Receipt> named(std::string_view name);
  std::string name() const;
  auto operator<=>(const Receipt&) const = default;
};

// The save that an entry of the directory belongs to, if it has one of the forms above.
std::optional<std::string> save_id_of(std::string_view name);
// The rank in the name of a data file.
int writer_of(std::string_view data_file);

// What file systems and file managers add, such as a deleted file that is still open. A directory
// with only these counts as empty.
bool is_clutter(std::string_view name);

// One name that stays in its directory.
bool is_bare_name(std::string_view name);
// Bare names joined by '/'.
bool is_relative_name(std::string_view name);
// A relative name that leads to none of a checkpoint's own files.
bool is_exposable_name(std::string_view name);

}  // namespace torchcairn
