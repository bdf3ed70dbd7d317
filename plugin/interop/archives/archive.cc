#include "interop/archives/archive.h"

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::archives {

Archive::Archive(FileSet& files, std::vector<zip::Record> records)
    : files_(files), records_(std::move(records)) {
  for (size_t place = 0; place < records_.size(); ++place) {
    const std::string& name = records_[place].name;
    if (!name.ends_with('/'))
      places_.emplace(name.substr(is_numpy() ? 0 : name.find('/') + 1), place);
  }
}

Archive Archive::in(FileSet& files, uint32_t file, uint64_t offset, std::optional<uint64_t> size) {
  std::vector<zip::Record> records =
      zip::read_directory(*files.open(file)->file, offset, size.value_or(files.size_of(file)));
  for (zip::Record& record : records) record.file = file;
  return {files, std::move(records)};
}

// Each has two signs, so that damage to one name does not make it something else.
Archive::Kind Archive::kind() const {
  if (is_numpy()) return Kind::kNumpy;
  if (has("constants.pkl") || !names_after("code/__torch__").empty()) return Kind::kScript;
  const bool is_exported =
      has("archive_format") || has("archive_version") || has("serialized_exported_program.json");
  if (is_exported) return Kind::kExported;
  return has("data.pkl") || has("byteorder") ? Kind::kSaved : Kind::kOther;
}

const zip::Record& Archive::at(std::string_view name) const {
  const auto found = places_.find(name);
  if (found == places_.end()) throw CorruptionError("it lacks the record " + quote(name));
  return records_[found->second];
}

std::vector<std::string> Archive::names_after(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto it = places_.lower_bound(prefix); it != places_.end() && it->first.starts_with(prefix);
       ++it) {
    names.emplace_back(it->first.substr(prefix.size()));
  }
  return names;
}

std::string Archive::read(std::string_view name) {
  std::string contents;
  const zip::Record& record = at(name);
  const uint64_t most = std::max<uint64_t>(kMaxSectionBytes, files_.size_of(record.file));
  zip::stream_record(*files_.open(record.file)->file, record, kMiB, [&](Bytes part) {
    bytes_read_ += part.size();
    if (bytes_read_ > most) {
      throw UnsupportedError(
          formatted("it has more than {} besides its tensors", size_text(kMaxSectionBytes)));
    }
    contents.append(reinterpret_cast<const char*>(part.data()), part.size());
  });
  return contents;
}

std::string Archive::start_of(const zip::Record& record, size_t size) const {
  return zip::start_of(*files_.open(record.file)->file, record, size);
}

void Archive::check(const zip::Record& record) const {
  zip::stream_record(*files_.open(record.file)->file, record, kMiB);
}

}  // namespace torchcairn::archives
