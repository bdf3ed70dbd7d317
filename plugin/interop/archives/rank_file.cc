#include "interop/archives/rank_file.h"

#include "interop/archives/plain.h"
#include "interop/rank_files.h"
#include "layout/box.h"

namespace torchcairn::archives {

RankFile::RankFile(Contents& contents, FileSet& files, const Location& location)
    : contents_(contents), location_(location) {
  const uint32_t file = files.add(location);
  reading([&] {
    Archive& archive = archive_.emplace(Archive::in(files, file));
    pickle_.emplace(archive.read("data.pkl"));
    tensors_.emplace(contents, archive, *pickle_);
    items_.emplace(contents, archive, *pickle_);
    contents.records.insert(contents.records.end(), archive.records().begin(),
                            archive.records().end());
    // torch.save names the records after the file.
    const std::optional<int64_t> writer = rank_in_name(archive.at("data.pkl").name);
    if (writer && writer != rank_in_name(location.name()))
      throw CorruptionError(formatted("rank {} has written it, under another name", *writer));
  });
}

View RankFile::view_of(const Item& tensor) const {
  std::optional<View> view = tensors_->view_of(tensor);
  if (!view || !view->is_valid()) throw CorruptionError("it lacks a tensor that it should have");
  return std::move(*view);
}

std::string RankFile::likeness_of(const Item& item) const {
  if (!is_tensor(item)) return plain_value(contents_, item).value_or(Value()).to_string();
  const std::optional<View> view = tensors_->view_of(item);
  if (!view || !view->record) return "";
  return formatted("{} {} {}", shape_text(view->shape), view->offset, view->record->crc);
}

void RankFile::refuse_as_foreign(const RankFile& first, std::string_view what) const {
  throw CorruptionError(formatted("it is not of the same save as {}, since they differ in {}",
                                  quote(first.location_.name()), what));
}

const Item* entry_of(const Item& mapping, std::string_view name) {
  const std::vector<const Item*> entries = mapping.entries();
  for (size_t i = 0; i + 1 < entries.size(); i += 2) {
    if (entries[i]->kind == Item::Kind::kString && entries[i]->text == name)
      return entries[i + 1]->kind == Item::Kind::kNone ? nullptr : entries[i + 1];
  }
  return nullptr;
}

const Item& needed_entry(const Item& mapping, std::string_view name) {
  if (const Item* entry = entry_of(mapping, name)) return *entry;
  throw CorruptionError("it lacks " + quote(name));
}

}  // namespace torchcairn::archives
