#include "format/receipts.h"

#include <map>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::optional<ManifestReader> read_if_there(const Location& file) {
  try {
    return ManifestReader::of_file(file);
  } catch (const NotFoundError&) {
    return std::nullopt;
  }
}

std::vector<Receipt> receipts_in(const Location& directory) {
  return receipts_among(directory.fs().list_starting_with(directory.path(), kReceiptPrefix));
}

// A directory's entries at one moment, for when manifest.pb and the receipts disagree.
class Evidence {
 public:
  explicit Evidence(const Location& directory)
      : directory_(directory), entries_(directory.list()), receipts_(receipts_among(entries_)) {
    for (const FileInfo& entry : entries_) by_name_[entry.name] = &entry;
  }

  // `named` is manifest.pb. Throws ReplacedError if a receipt has gone since the listing.
  std::optional<ManifestReader> choose(std::optional<ManifestReader> named) const {
    const std::string named_id = named ? named->summary().save_id : "";
    if (named && is_whole(*named)) {
      check_none_is_later(named->summary());
      const auto own = std::ranges::find(receipts_, named_id, &Receipt::save_id);
      const bool is_amended = own != receipts_.end() && own->revision > named->summary().revision;
      return is_amended ? read(*own) : std::move(named);
    }
    for (const Receipt& receipt : receipts_) {
      if (ManifestReader manifest = read(receipt); is_whole(manifest)) return manifest;
    }
    const auto is_its_data = [&](const FileInfo& entry) {
      return save_id_of(entry.name) == named_id && !is_mark(entry.name);
    };
    // With none of its files, it has outlived a deletion. With some, the checkpoint is damaged.
    return std::ranges::any_of(entries_, is_its_data) ? std::move(named) : std::nullopt;
  }

 private:
  ManifestReader read(const Receipt& receipt) const {
    std::optional<ManifestReader> manifest = read_if_there(directory_ / receipt.name());
    if (!manifest) fail_as_replaced();
    return std::move(*manifest);
  }

  // A finished save has removed the earlier ones. If one is whole again and has manifest.pb, either
  // a user has put it back, or all its requests have come twice. Only time can rule the latter out.
  void check_none_is_later(const Summary& named) const {
    const auto file = by_name_.find(kManifestName);
    // While a save is under way, the one that it replaces has a receipt.
    const bool has_receipt = std::ranges::count(receipts_, named.save_id, &Receipt::save_id) > 0;
    for (const Receipt& later : receipts_) {
      if (later.revision <= named.revision || later.save_id == named.save_id ||
          (has_receipt && is_unfinished(later)) || file == by_name_.end() ||
          file->second->modified > by_name_.at(later.name())->modified + kLifeOfRequest)
        continue;
      if (ManifestReader manifest = read(later); !is_whole(manifest)) continue;
      // A save may have committed since manifest.pb was read.
      const std::optional<ManifestReader> again = read_if_there(directory_ / kManifestName);
      if (!again || again->summary().save_id != named.save_id) fail_as_replaced();
      throw ConflictError(formatted(
          "{} has two whole saves: an earlier one came back just after the last. To read the "
          "earlier, delete {}. To read the last, delete {}",
          directory_.quoted(), quote(later.name()), quote(kManifestName)));
    }
  }

  // A marker that is newer than the receipt has come late.
  bool is_unfinished(const Receipt& receipt) const {
    const auto marker = by_name_.find(marker_name(receipt.save_id));
    return marker != by_name_.end() &&
           marker->second->modified <= by_name_.at(receipt.name())->modified;
  }

  [[noreturn]] void fail_as_replaced() const {
    throw ReplacedError(directory_.quoted() + " keeps being replaced. Try again");
  }

  bool is_whole(ManifestReader& manifest) const {
    const std::string& id = manifest.summary().save_id;
    const FileTable& table = manifest.table();
    const auto has_file = [&](const DataFile& file) {
      return by_name_.contains(file.name) && by_name_.at(file.name)->size == file.size;
    };
    const auto has_asset = [&](const AssetFile& asset) {
      return (directory_ / assets_name(id) / asset.name).stat().has_value();
    };
    const bool has_receipt = std::ranges::count(receipts_, id, &Receipt::save_id) > 0;
    return (has_receipt || !table.files.empty()) && std::ranges::all_of(table.files, has_file) &&
           std::ranges::all_of(table.assets, has_asset);
  }

  const Location& directory_;
  std::vector<FileInfo> entries_;
  std::vector<Receipt> receipts_;
  std::map<std::string_view, const FileInfo*> by_name_;
};

ManifestReader look_for_manifest(const Location& directory) {
  const Location file = directory / kManifestName;
  std::optional<ManifestReader> named = read_if_there(file);
  // One without a revision was not committed here with a receipt, and so cannot have come late.
  if (named && named->summary().revision == 0) return std::move(*named);
  const std::vector<Receipt> receipts = receipts_in(directory);
  if (named && receipts == std::vector{receipt_of(named->summary())}) return std::move(*named);
  if (!named && receipts.empty()) throw NotFoundError(formatted("there is no {}", file.quoted()));
  const bool has_name = named.has_value();
  if (auto chosen = Evidence(directory).choose(std::move(named))) return std::move(*chosen);
  throw NotFoundError(has_name ? formatted("{} has none of its files. It was deleted, or is a copy "
                                           "that has yet to finish",
                                           file.quoted())
                               : formatted("there is no {}", file.quoted()));
}

}  // namespace

ManifestReader current_manifest(const Location& directory) {
  constexpr int kAttempts = 8;
  for (int attempt = 1;; ++attempt) {
    try {
      return look_for_manifest(directory);
    } catch (const ReplacedError&) {
      if (attempt == kAttempts) throw;
    }
  }
}

bool has_manifest(const Location& directory) {
  if ((directory / kManifestName).stat()) return true;
  if (!directory.is_on_object_store() || receipts_in(directory).empty()) return false;
  try {
    current_manifest(directory);
  } catch (const NotFoundError&) {
    return false;
  } catch (const CorruptionError&) {  // NOLINT(*-empty-catch): whoever reads it hears of that.
  }
  return true;
}

std::vector<Receipt> receipts_among(std::span<const FileInfo> entries) {
  std::vector<Receipt> receipts;
  for (const FileInfo& entry : entries) {
    if (std::optional<Receipt> receipt = Receipt::named(entry.name)) receipts.push_back(*receipt);
  }
  std::ranges::sort(receipts, std::greater());
  return receipts;
}

std::string encode_revised(Manifest& manifest, std::span<const FileInfo> entries) {
  uint64_t& revision = manifest.summary.revision;
  const std::vector<Receipt> receipts = receipts_among(entries);
  revision = revision_after(std::max(revision, receipts.empty() ? 0 : receipts[0].revision));
  return encode_manifest(manifest);
}

void ensure_receipt(const Location& directory, std::span<const FileInfo> entries,
                    ManifestReader& manifest) {
  const std::string& id = manifest.summary().save_id;
  if (std::ranges::count(receipts_among(entries), id, &Receipt::save_id) > 0) return;
  try {
    Manifest all = manifest.read_all();
    all.summary.revision = std::max<uint64_t>(all.summary.revision, 1);
    write_file(directory / receipt_of(all.summary).name(), encode_manifest(all));
  } catch (const CorruptionError&) {
    return;  // There is nothing to keep.
  } catch (const ReplacedError&) {
    return;
  }
}

void mend_manifest(const Location& directory) {
  const Location file = directory / kManifestName;
  std::optional<Location> current;
  try {
    current = current_manifest(directory).file();
    if (current->path() != file.path()) copy_file(*current, file);
  } catch (const NotFoundError&) {
    // Otherwise it has just been replaced, by one who mends in turn.
    if (!current) directory.fs().remove(file.path());
  } catch (const ReplacedError&) {
    return;
  }
}

void withdraw_manifest(const Location& directory, const std::string& save_id) {
  const Location file = directory / kManifestName;
  const std::optional<ManifestReader> named = read_if_there(file);
  if (named && named->summary().save_id == save_id) directory.fs().remove(file.path());
  mend_manifest(directory);
}

}  // namespace torchcairn
