#include <algorithm>

#include "base/text.h"
#include "format/names.h"
#include "interop/archives/dcp_items.h"
#include "interop/archives/pickle.h"
#include "interop/archives/readers.h"
#include "interop/archives/saved.h"
#include "interop/file_source.h"
#include "layout/box.h"

namespace torchcairn::archives {
namespace {

using Kind = Item::Kind;

// One key of the flattened state.
struct DcpEntry {
  std::vector<Edge> path{};      // In the state as it was saved.
  std::optional<DType> dtype{};  // Only for a tensor, like the next two.
  Shape shape{};
  std::map<Shape, Shape> boxes{};  // The size of each, by its origin.
  // By origin. Ranks that save without collectives each write what they all have.
  std::map<Shape, std::vector<DcpItem>> items{};
  std::string obstacle{};
};

constexpr const char* kDiffers = "it differs between the ranks, which each saved their own";

class DcpReader {
 public:
  DcpReader(Contents& contents, FileSet& files) : contents_(contents), files_(files) {}

  void plan(const Location& index, const Item& metadata) {
    if (metadata.kind != Kind::kObject || metadata.text != "Metadata") {
      throw UnsupportedError(formatted("it holds a pickled {} instead of DCP's metadata",
                                       quote(metadata.global_name())));
    }
    const std::vector<const Item*> listed = metadata.attribute("state_dict_metadata").entries();
    for (size_t i = 0; i < listed.size(); i += 2) plan_entry(listed[i]->text, *listed[i + 1]);
    const Item* planned = metadata.find("planner_data");
    if (planned != nullptr && planned->is_mapping()) plan_paths(planned->entries());
    const std::vector<const Item*> stored = metadata.attribute("storage_data").entries();
    for (size_t i = 0; i < stored.size(); i += 2) plan_item(index, *stored[i], *stored[i + 1]);
  }

  void add_all() {
    contents_.graph.add({.kind = VertexKind::kDict});
    for (const auto& known : order_) link(known->second.path, add(known->first, known->second));
    for (const VertexId branch : branches_ | std::views::values) make_list_if_numbered(branch);
  }

 private:
  using Entries = std::map<std::string, DcpEntry, std::less<>>;

  void plan_entry(std::string_view key, const Item& described) {
    contents_.enter({}, key);
    const auto [known, is_new] = entries_.try_emplace(std::string(key));
    DcpEntry& entry = known->second;
    if (is_new) order_.push_back(known);
    if (is_new) entry.path = {{known->first}};
    const Item* size = described.find("size");
    if (size == nullptr) return;
    const Item& properties = described.attribute("properties").built_state();
    const Item& type =
        properties.kind == Kind::kDict ? properties.attribute("dtype") : properties.part(0);
    const std::optional<DType> dtype = dtype_named(type.text);
    if (!dtype) entry.obstacle = "it has the dtype " + quote(type.text.substr(0, 32));
    if (!is_new && (entry.dtype != dtype || entry.shape != size->sizes()))
      entry.obstacle = kDiffers;
    entry.dtype = dtype;
    entry.shape = size->sizes();
    if (dtype && !is_storable(entry.shape, element_size(*dtype)))
      throw CorruptionError(key_text(key) + " has an impossible shape");
    for (const Item* box : described.attribute("chunks").parts) {
      contents_.enter({}, "");
      const Shape sizes = box->attribute("sizes").sizes();
      if (std::ranges::count(sizes, 0) > 0) continue;
      if (entry.boxes.try_emplace(box->attribute("offsets").sizes(), sizes).first->second != sizes)
        entry.obstacle = kDiffers;
    }
  }

  void plan_paths(const std::vector<const Item*>& paths) {
    for (size_t i = 0; i < paths.size(); i += 2) {
      const auto known = entries_.find(paths[i]->text);
      if (known == entries_.end() || paths[i + 1]->parts.empty()) continue;
      std::vector<Edge>& path = known->second.path = {};
      Place place;
      for (const Item* name : paths[i + 1]->parts) {
        const bool is_integer = name->kind == Kind::kInt;
        path.push_back({is_integer ? std::to_string(name->number) : std::string(name->text), kNoId,
                        is_integer});
        place = {"", contents_.enter(place, path.back().name).depth};
      }
    }
  }

  void plan_item(const Location& index, const Item& item, const Item& place) {
    const auto known = entries_.find(item.attribute("fqn").text);
    if (known == entries_.end()) throw CorruptionError("it places something that it does not list");
    contents_.enter({}, known->first);
    DcpEntry& entry = known->second;
    const Item* origin = item.find("offset");
    const bool is_box = origin != nullptr && origin->kind != Kind::kNone;
    DcpItem& stored = entry.items[is_box ? origin->sizes() : Shape()].emplace_back(
        known->first, file_named(index, place.attribute("relative_path").text),
        place.attribute("offset").number, place.attribute("length").number);
    const uint64_t file_size = files_.size_of(stored.file);
    if (stored.offset > file_size || stored.size > file_size - stored.offset)
      throw CorruptionError(formatted("{} is cut short in {}", quote(files_.path(stored.file)),
                                      key_text(stored.key)));
    const Item* extensions = place.find("transform_descriptors");
    for (const Item* extension :
         extensions != nullptr ? extensions->parts : std::vector<const Item*>()) {
      if (extension->text != "stream.zstd/1" || stored.is_compressed)
        throw UnsupportedError("it was written through the extension " + quote(extension->text));
      stored.is_compressed = true;
    }
  }

  uint32_t file_named(const Location& index, std::string_view name) {
    if (!is_relative_name(name))
      throw CorruptionError(formatted("it names {}, which is outside its directory", quote(name)));
    contents_.spend(name.size());
    const auto [known, is_new] = numbers_.try_emplace(std::string(name));
    if (is_new) known->second = files_.add(index.directory() / name);
    return known->second;
  }

  VertexId add(const std::string& key, const DcpEntry& entry) {
    if (!entry.obstacle.empty()) return contents_.add_stand_in(entry.obstacle);
    const auto copies_at = [&](const Shape& origin) -> const std::vector<DcpItem>& {
      const auto found = entry.items.find(origin);
      if (found == entry.items.end())
        throw CorruptionError("it has no place for all of " + key_text(key));
      return found->second;
    };
    if (!entry.dtype) return add_value(copies_at({}));
    std::vector<Tile> tiles;
    for (const auto& [origin, sizes] : entry.boxes) {
      if (!lies_within({origin, sizes}, entry.shape))
        throw CorruptionError(key_text(key) + " has a part outside its shape");
      const std::vector<DcpItem>& copies = copies_at(origin);
      const auto view_of = [items = items_, dtype = *entry.dtype, sizes](const DcpItem& it) {
        return items->naming_file(it, [&] { return items->view_of(it, dtype, sizes); });
      };
      const auto checksum_of = [&](const DcpItem& it) { return view_of(it).record->crc; };
      if (differ(copies, checksum_of)) return contents_.add_stand_in(kDiffers);
      tiles.push_back({.box = {origin, sizes}, .find = std::bind_front(view_of, copies[0])});
    }
    std::vector<const Box*> boxes;
    for (const Tile& tile : tiles) boxes.push_back(&tile.box);
    check_tiling(entry.shape, boxes, key_text(key));
    return contents_.add_tiled(*entry.dtype, entry.shape, std::move(tiles));
  }

  VertexId add_value(const std::vector<DcpItem>& copies) {
    const auto checksums_of = [&](const DcpItem& item) {
      const Archive archive = items_->naming_file(item, [&] { return items_->archive_of(item); });
      std::vector<uint32_t> checksums;
      for (const std::string& name : archive.names_after("data"))
        checksums.push_back(archive.at("data" + name).crc);
      return checksums;
    };
    if (differ(copies, checksums_of)) return contents_.add_stand_in(kDiffers);
    return items_->naming_file(copies[0], [&] {
      Archive archive = items_->archive_of(copies[0]);
      return add_saved(contents_, archive, {copies[0].key});
    });
  }

  static bool differ(const std::vector<DcpItem>& copies, const auto& checksum_of) {
    if (copies.size() == 1) return false;
    const auto first = checksum_of(copies[0]);
    return std::ranges::any_of(copies | std::views::drop(1),
                               [&](const DcpItem& it) { return checksum_of(it) != first; });
  }

  void link(std::vector<Edge> path, VertexId leaf) {
    Graph& graph = contents_.graph;
    VertexId parent = kRoot;
    for (Edge& edge : std::span(path).first(path.size() - 1)) {
      const auto [branch, is_new] = branches_.try_emplace({parent, edge.name});
      if (is_new) {
        edge.child = branch->second = graph.add({.kind = VertexKind::kDict});
        graph.vertices[parent].children.push_back(edge);
      }
      parent = branch->second;
    }
    path.back().child = leaf;
    graph.vertices[parent].children.push_back(std::move(path.back()));
  }

  // Flattening turns a dict's keys into text, so only a list's names are integers.
  void make_list_if_numbered(VertexId branch) {
    Vertex& vertex = contents_.graph.vertices[branch];
    std::vector<Edge> sorted(vertex.children.size());
    for (const Edge& edge : vertex.children) {
      const int64_t place = edge.is_integer ? parse_int(edge.name).value() : -1;
      if (place < 0 || place >= std::ssize(sorted) || sorted[place].child != kNoId) return;
      sorted[place] = edge;
    }
    vertex = {.kind = VertexKind::kList, .children = std::move(sorted)};
  }

  Contents& contents_;
  FileSet& files_;
  std::shared_ptr<DcpItems> items_ = std::make_shared<DcpItems>(files_);
  Entries entries_;
  std::vector<Entries::iterator> order_;
  std::map<std::string, uint32_t> numbers_;  // Of the files.
  std::map<std::pair<VertexId, std::string>, VertexId> branches_;
};

}  // namespace

void read_dcp(Contents& contents, FileSet& files, const std::vector<Location>& indexes) {
  contents.producer = "torch.distributed.checkpoint";
  DcpReader reader(contents, files);
  for (const Location& index : indexes) {
    std::string bytes = read_description(index);
    naming_failure(index.path(), [&] { reader.plan(index, Pickle(std::move(bytes)).root()); });
  }
  naming_failure(indexes.at(0).directory().path(), [&] { reader.add_all(); });
}

}  // namespace torchcairn::archives
