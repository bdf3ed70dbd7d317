#include "interop/archives/saved.h"

#include "base/limits.h"
#include "base/text.h"
#include "interop/archives/values.h"

namespace torchcairn::archives {
namespace {

// Nothing says how long it is, so more and more of the file is tried.
std::unique_ptr<Pickle> take_pickle(const ReadableFile& file, uint64_t& offset) {
  for (uint64_t size = 64 * kKiB;; size *= 4) {
    try {
      auto pickle = std::make_unique<Pickle>(read_range(file, offset, size));
      offset += pickle->size();
      return pickle;
    } catch (const Pickle::CutShort&) {
      if (offset + size >= file.size()) throw;
    }
  }
}

// The size of each storage's elements, by its name.
std::map<std::string_view, size_t> element_sizes(const Pickle& state) {
  std::map<std::string_view, size_t> sizes;
  for (const Item& item : state.items()) {
    if (item.kind != Item::Kind::kStorage) continue;
    // The types that are not known here are quantized, with a few elements in a byte.
    const DType dtype = dtype_of_storage(item.part(0).part(1).text).value_or(DType::kUInt8);
    sizes.emplace(item.part(0).part(2).text, element_size(dtype));
  }
  return sizes;
}

}  // namespace

VertexId add_saved(Contents& contents, Archive& archive, const Place& place) {
  const Pickle pickle(archive.read("data.pkl"));
  return ItemReader(contents, archive, pickle).add(pickle.root(), place);
}

// Three pickles about the format, the state, the names of its storages, and then each of those as
// a count and its elements.
VertexId add_saved_before_zip(Contents& contents, FileSet& files, uint32_t file) {
  const std::shared_ptr<const OpenFile> opened = files.open(file);
  const ReadableFile& bytes = *opened->file;
  uint64_t offset = 0;
  for (int skipped = 0; skipped < 3; ++skipped) take_pickle(bytes, offset);
  const std::unique_ptr<Pickle> state = take_pickle(bytes, offset);
  const std::unique_ptr<Pickle> names = take_pickle(bytes, offset);
  const std::map<std::string_view, size_t> sizes = element_sizes(*state);

  std::vector<zip::Record> records;
  for (const Item* name : names->root().as(Item::Kind::kList).parts) {
    contents.enter({}, name->text);
    const auto size = sizes.find(name->text);
    if (size == sizes.end()) throw CorruptionError("it lists a storage that nothing uses");
    uint64_t count = 0;
    zip::read_exactly(bytes, offset, std::as_writable_bytes(std::span(&count, 1)));
    offset += sizeof count;
    if (count > (bytes.size() - offset) / size->second) throw CorruptionError("it is cut short");
    records.push_back(
        zip::Record::bare(formatted("/data/{}", name->text), file, offset, count * size->second));
    offset += records.back().size;
  }
  Archive archive(files, std::move(records));
  return ItemReader(contents, archive, *state).add(state->root(), {});
}

}  // namespace torchcairn::archives
