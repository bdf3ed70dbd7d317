#include "format/names.h"

#include <algorithm>

#include "base/stopwatch.h"
#include "base/text.h"
#include "storage/hidden_names.h"

namespace torchcairn {
namespace {

constexpr size_t kSaveIdLength = 20;

bool is_data_file_ending(std::string_view ending) {
  if (!ending.ends_with(kDataSuffix) && !ending.ends_with(kHiddenDataSuffix)) return false;
  const std::vector<std::string_view> parts = split(ending.substr(0, ending.rfind('.')), '-');
  return parts.size() == 3 && parts[0].empty() && parse_int(parts[1]) && parse_int(parts[2]);
}

}  // namespace

std::string new_save_id(std::string_view prefix) {
  return formatted("{}{}", prefix, random_hex(kSaveIdLength - prefix.size()));
}

bool is_save_id(std::string_view text) {
  return text.size() == kSaveIdLength &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string marker_name(std::string_view save_id) { return formatted("{}.pending", save_id); }
std::string tombstone_name(std::string_view save_id) { return formatted("{}.dropped", save_id); }
std::string assets_name(std::string_view save_id) { return formatted("{}-assets", save_id); }

std::string data_file_name(std::string_view save_id, int rank, size_t number,
                           std::string_view suffix) {
  return formatted("{}-{}-{}{}", save_id, rank, number, suffix);
}

bool is_mark(std::string_view name) {
  const std::string_view id = name.substr(0, kSaveIdLength);
  return is_save_id(id) && (name == marker_name(id) || name == tombstone_name(id));
}

uint64_t revision_after(uint64_t highest) {
  return std::max(static_cast<uint64_t>(seconds_since_1970() * 1e6), highest + 1);
}

std::optional<Receipt> Receipt::named(std::string_view name) {
  if (!name.starts_with(kReceiptPrefix)) return std::nullopt;
  const std::vector<std::string_view> parts = split(name, '-');
  if (parts.size() != 3) return std::nullopt;
  const Receipt receipt{static_cast<uint64_t>(parse_int(parts[1]).value_or(0)),
                        std::string(parts[2].substr(0, kSaveIdLength))};
  return is_save_id(receipt.save_id) && receipt.name() == name ? std::optional(receipt)
                                                               : std::nullopt;
}

std::string Receipt::name() const {
  return formatted("{}{}-{}.pb", kReceiptPrefix, revision, save_id);
}

std::optional<std::string> save_id_of(std::string_view name) {
  name = name_when_finished(name);
  if (const std::optional<Receipt> receipt = Receipt::named(name)) return receipt->save_id;
  const std::string_view id = name.substr(0, kSaveIdLength);
  const bool ours = is_save_id(id) && (is_mark(name) || name == assets_name(id) ||
                                       is_data_file_ending(name.substr(id.size())));
  return ours ? std::optional<std::string>(id) : std::nullopt;
}

int writer_of(std::string_view data_file) {
  return static_cast<int>(parse_int(split(data_file, '-').at(1)).value_or(0));
}

bool is_clutter(std::string_view name) {
  return name == "lost+found" || name == ".DS_Store" || name.starts_with(".nfs") ||
         name.starts_with(".fuse_hidden") || name.starts_with(kProbePrefix) ||
         name.starts_with(kClaimPrefix) || name.starts_with(kDraftPrefix) ||
         name_when_finished(name) != name;
}

bool is_bare_name(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         name.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos;
}

bool is_relative_name(std::string_view name) {
  return std::ranges::all_of(split(name, '/'), is_bare_name);
}

bool is_exposable_name(std::string_view name) {
  const std::string_view top = name.substr(0, name.find('/'));
  return is_relative_name(name) && top != kManifestName && !save_id_of(top);
}

}  // namespace torchcairn
