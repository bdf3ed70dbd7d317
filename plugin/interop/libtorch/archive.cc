#include "interop/libtorch/archive.h"

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::libtorch {

Archive::Archive(const ReadableFile& file, const std::vector<zip::Record>& records) : file_(file) {
  for (const zip::Record& record : records) {
    const std::string_view name = record.name;
    if (!name.ends_with('/')) records_.emplace(name.substr(name.find('/') + 1), &record);
  }
}

// Each has two signs, so that damage to one name does not make it something else.
Archive::Kind Archive::kind() const {
  if (has("constants.pkl") || !names_after("code/__torch__").empty()) return Kind::kScript;
  const bool is_exported =
      has("archive_format") || has("archive_version") || has("serialized_exported_program.json");
  return is_exported ? Kind::kExported : Kind::kOther;
}

const zip::Record& Archive::at(std::string_view name) const {
  const auto found = records_.find(name);
  if (found == records_.end()) throw CorruptionError("it lacks the record " + quote(name));
  return *found->second;
}

std::vector<std::string> Archive::names_after(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto it = records_.lower_bound(prefix);
       it != records_.end() && it->first.starts_with(prefix); ++it) {
    names.emplace_back(it->first.substr(prefix.size()));
  }
  return names;
}

std::string Archive::read(std::string_view name) {
  std::string contents;
  zip::stream_record(file_, at(name), kMiB, [&](Bytes part) {
    bytes_read_ += part.size();
    if (bytes_read_ > kMaxSectionBytes) {
      throw UnsupportedError(
          formatted("it has more than {} besides its tensors", size_text(kMaxSectionBytes)));
    }
    contents.append(reinterpret_cast<const char*>(part.data()), part.size());
  });
  return contents;
}

}  // namespace torchcairn::libtorch
