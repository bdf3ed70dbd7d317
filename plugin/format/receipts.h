// On an object store, a request to put or delete manifest.pb may take effect long after it was
// sent, and not every store can refuse it. So each commit first puts its manifest under a name that
// is never used again, its receipt, and manifest.pb is believed only while its save is whole.
#pragma once

#include "format/manifest.h"
#include "format/names.h"

namespace torchcairn {

// What ManifestReader(directory) reads on an object store. Throws as that does.
ManifestReader current_manifest(const Location& directory);

// Whether the directory has a manifest, sound or not, or a receipt that stands in for one.
bool has_manifest(const Location& directory);

// Newest first.
std::vector<Receipt> receipts_among(std::span<const FileInfo> entries);

inline Receipt receipt_of(const Summary& summary) { return {summary.revision, summary.save_id}; }

// Gives the manifest a revision above its own and all in `entries`, and returns its bytes.
std::string encode_revised(Manifest& manifest, std::span<const FileInfo> entries);

// For a checkpoint that was copied in, or saved by an earlier release: it then outlasts a save that
// replaces manifest.pb and fails. `entries` are the directory's.
void ensure_receipt(const Location& directory, std::span<const FileInfo> entries,
                    ManifestReader& manifest);

// Has manifest.pb say what torchcairn reads, for the sake of tools that copy the directory.
void mend_manifest(const Location& directory);

// As mend_manifest(), for a save whose data has just been removed. manifest.pb then no longer names
// that save, even if a late request has brought one of its files back.
void withdraw_manifest(const Location& directory, const std::string& save_id);

}  // namespace torchcairn
