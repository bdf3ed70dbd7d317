#include <algorithm>
#include <set>

#include "base/limits.h"
#include "base/parallel.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/file_source.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/crc32c.h"
#include "interop/tensorflow/tensorflow.h"
#include "layout/box.h"
#include "layout/box_index.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// Elements as nested lists of bytes.
Value nest(std::span<std::string> strings, std::span<const int64_t> shape) {
  if (shape.empty()) return Value::bytes(std::move(strings[0]));
  Value::List items;
  const size_t step = strings.empty() ? 1 : strings.size() / shape[0];
  for (size_t first = 0; first < strings.size(); first += step)
    items.push_back(nest(strings.subspan(first, step), shape.subspan(1)));
  return Value::list(std::move(items));
}

// Which objects lead to anything that was saved. Keras attaches many that do not.
std::vector<bool> find_valued(const std::vector<tf::Object>& objects) {
  std::vector<std::vector<VertexId>> parents(objects.size());
  std::vector<VertexId> ahead;
  for (VertexId id = 0; id < objects.size(); ++id) {
    for (const Edge& edge : objects[id].children) parents[edge.child].push_back(id);
    if (!objects[id].attributes.empty() || !objects[id].slots.empty()) ahead.push_back(id);
  }
  std::vector<bool> valued(objects.size());
  while (!ahead.empty()) {
    const VertexId id = ahead.back();
    ahead.pop_back();
    if (!valued[id]) ahead.insert(ahead.end(), parents[id].begin(), parents[id].end());
    valued[id] = true;
  }
  return valued;
}

class TensorFlowSource final : public FileSource {
 public:
  explicit TensorFlowSource(const Location& index)
      : FileSource(index),
        prefix_(index.directory() /
                index.name().substr(0, index.name().size() - tf::kIndexSuffix.size())) {
    const std::string bytes = read_description(index);
    naming_failure(index.path(), [&] {
      index_ = tf::decode_index(bytes);
      if (index_.entries.contains(std::string(tf::kGraphKey))) {
        add_objects();
      } else {
        graph_.add({.kind = VertexKind::kDict, .type_name = std::string(kFlatType)});
      }
      add_named();
    });
    finish_opening("TensorFlow");
  }

  // A checksum covers a whole stored piece, so each needed piece is first read once to check it.
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    std::map<std::pair<TensorId, size_t>, std::string_view> needed;
    for (const ReadRequest& request : requests) {
      const std::vector<Piece>& pieces = pieces_of(request.tensor);
      const BoxIndex blocks = BoxIndex::of(request.blocks);
      for (size_t i = 0; i < pieces.size(); ++i) {
        if (unchecked_[request.tensor][i] != nullptr && !blocks.meeting(pieces[i].box).empty())
          needed[{request.tensor, i}] = request.key;
      }
    }
    const std::vector jobs(needed.begin(), needed.end());
    const Workload workload = Workload::plan(options, files_.traits());
    std::vector<Scratch> buffers(workload.threads);
    parallel_for(jobs.size(), workload.threads, [&](size_t job, size_t worker) {
      const auto [tensor, piece] = jobs[job].first;
      const tf::Entry*& entry = unchecked_[tensor][piece];
      const MutableBytes buffer(buffers[worker].reserve(workload.window), workload.window);
      check_crc(*entry, pieces_of(tensor)[piece].file, buffer, jobs[job].second);
      entry = nullptr;
    });
    return FileSource::prepare(requests, options);
  }

 private:
  void check_crc(const tf::Entry& entry, uint32_t file, MutableBytes buffer, std::string_view key) {
    const std::shared_ptr<const OpenFile> opened = files_.open(file);
    uint32_t crc = 0;
    for (uint64_t done = 0; done < entry.size; done += buffer.size()) {
      throw_if_cancelled();
      const MutableBytes part = buffer.first(std::min<uint64_t>(buffer.size(), entry.size - done));
      crc = extend_crc32c(crc, part.first(opened->file->read(entry.offset + done, {&part, 1})));
    }
    if (masked(crc) != entry.masked_crc)
      throw CorruptionError(
          formatted("{} fails its checksum in {}", key_text(key), quote(files_.path(file))));
  }

  // The file that has all of the entry's bytes.
  uint32_t file_of(const tf::Entry& entry, const std::string& key) {
    const auto [known, is_new] = shards_.try_emplace(entry.shard);
    if (is_new) {
      const std::string name = prefix_.name() + tf::data_suffix(entry.shard, index_.shard_count);
      known->second = files_.add(prefix_.directory() / name);
    }
    if (entry.offset + entry.size > files_.size_of(known->second))
      throw CorruptionError(
          formatted("{} is cut short in {}", quote(files_.path(known->second)), quote(key)));
    return known->second;
  }

  const tf::Entry& entry_at(const std::string& key) const {
    const auto found = index_.entries.find(key);
    if (found == index_.entries.end()) throw CorruptionError("it lacks the entry " + quote(key));
    return found->second;
  }

  // Reads an entry that becomes a plain value. These stay in memory, so their total is limited.
  std::string read_entry(const tf::Entry& entry, const std::string& key) {
    const uint32_t file = file_of(entry, key);
    bytes_in_memory_ +=
        entry.size + sizeof(Value) * std::min<uint64_t>(volume(entry.shape), entry.size);
    if (bytes_in_memory_ > 2 * kMaxSectionBytes)
      throw UnsupportedError(
          formatted("its strings take more than {}", size_text(2 * kMaxSectionBytes)));
    return read_range(*files_.open(file)->file, entry.offset, entry.size);
  }

  std::vector<std::string> read_strings(const std::string& key) {
    const tf::Entry& entry = entry_at(key);
    const std::string stored = read_entry(entry, key);
    try {
      return tf::decode_strings(stored, entry);
    } catch (const CorruptionError& error) {
      throw CorruptionError(formatted("{} in {} is damaged: {}", quote(key),
                                      quote(files_.path(file_of(entry, key))), error.message()));
    }
  }

  TensorId add_variable(const std::string& key, const tf::Entry& entry, DType dtype) {
    std::vector<Piece> pieces;
    std::vector<const tf::Entry*> stored;
    const auto add_piece = [&](const tf::Entry& part, Box box) {
      if (part.type != entry.type || part.shape != box.shape || !part.slices.empty() ||
          part.size != volume(part.shape) * element_size(dtype)) {
        throw CorruptionError(
            formatted("the bytes of {} do not fit its dtype and shape", quote(key)));
      }
      pieces.push_back({.box = std::move(box), .file = file_of(part, key), .offset = part.offset});
      stored.push_back(&part);
    };
    if (entry.slices.empty()) add_piece(entry, whole(entry.shape));
    for (Box slice : entry.slices) {
      const tf::Entry& part = entry_at(tf::slice_key(key, slice));
      for (size_t axis = 0; axis < slice.shape.size(); ++axis) {
        if (slice.shape[axis] == tf::kWholeAxis) slice.shape[axis] = entry.shape[axis];
      }
      add_piece(part, std::move(slice));
    }
    std::vector<const Box*> boxes;
    for (const Piece& piece : pieces) boxes.push_back(&piece.box);
    check_tiling(entry.shape, boxes, quote(key));
    unchecked_.push_back(std::move(stored));
    return add_tensor(dtype, entry.shape, std::move(pieces));
  }

  VertexId leaf(const std::string& key) {
    const auto [known, is_new] = leaves_.try_emplace(key, kNoId);
    if (!is_new) return known->second;
    const tf::Entry& entry = entry_at(key);
    if (const std::optional<DType> dtype = tf::dtype_of(entry.type)) {
      known->second = graph_.add_tensor_vertex(add_variable(key, entry, *dtype));
    } else if (entry.type != tf::kStringType) {
      if (entry.slices.empty()) file_of(entry, key);  // Throws if the data file is cut short.
      known->second = graph_.add(
          stand_in(formatted("PyTorch has nothing like TensorFlow's dtype number {}", entry.type)));
    } else if (!entry.slices.empty() || entry.shape.size() >= kMaxValueDepth) {
      known->second =
          graph_.add(stand_in("strings in slices or in that many dimensions are not supported"));
    } else {
      std::vector<std::string> strings = read_strings(key);
      known->second = graph_.add_value(nest(strings, entry.shape));
    }
    return known->second;
  }

  // The counter of Checkpoint.save() is a plain value here, as in torchcairn's own Checkpoint.
  VertexId counter(const std::string& key) {
    const tf::Entry& entry = entry_at(key);
    if (leaves_.contains(key) || tf::dtype_of(entry.type) != DType::kInt64 ||
        !entry.shape.empty() || entry.size != sizeof(int64_t)) {
      return leaf(key);
    }
    const std::string stored = read_entry(entry, key);
    if (stored.size() != entry.size ||
        masked(extend_crc32c(0, bytes_of(stored))) != entry.masked_crc)
      throw CorruptionError(formatted("{} fails its checksum in {}", quote(key),
                                      quote(files_.path(file_of(entry, key)))));
    return leaves_[key] = graph_.add({.value = read_fixed<int64_t>(stored, 0),
                                      .type_name = std::string(kSaveCounterType)});
  }

  void link(VertexId parent, std::string name, VertexId child) {
    if (child != kNoId) graph_.link(parent, std::move(name), child);
  }

  void add_objects() {
    const std::string key(tf::kGraphKey);
    leaves_[key] = kNoId;
    if (entry_at(key).type != tf::kStringType || !entry_at(key).shape.empty())
      throw CorruptionError("its object graph is not a string");
    const std::vector<tf::Object> objects = tf::decode_objects(read_strings(key)[0]);
    const std::vector<bool> valued = find_valued(objects);

    std::vector<VertexId> vertices(objects.size(), kNoId);
    std::vector<VertexId> containers;  // In the order in which they are reached.
    const auto vertex_for = [&](VertexId id, bool is_counter) {
      if (vertices[id] != kNoId) return vertices[id];
      const tf::Object& object = objects[id];
      const auto has_values = [&](const Edge& edge) {
        return valued[edge.child] && edge.child != id;
      };
      if (object.attributes.size() == 1 && object.attributes[0].name == tf::kVariableAttribute &&
          object.slots.empty() && std::ranges::none_of(object.children, has_values)) {
        const std::string& stored = object.attributes[0].key;
        return vertices[id] = is_counter ? counter(stored) : leaf(stored);
      }
      containers.push_back(id);
      return vertices[id] = graph_.add({.kind = VertexKind::kDict});
    };
    if (vertex_for(kRoot, false) == kNoId) graph_.add({.kind = VertexKind::kDict});
    for (size_t next = 0; next < containers.size(); ++next) {
      const VertexId id = containers[next];
      for (const tf::Object::Attribute& attribute : objects[id].attributes)
        link(vertices[id], attribute.name, leaf(attribute.key));
      for (const Edge& edge : objects[id].children) {
        // Checkpoint(root=...) gives its root an edge to itself.
        if (!valued[edge.child] || edge.child == id) continue;
        link(vertices[id], edge.name,
             vertex_for(edge.child, id == kRoot && edge.name == "save_counter"));
      }
    }
    add_slots(objects, vertices);
  }

  // As in an optimizer of PyTorch's: <optimizer>.state.<the variable's key>.<slot>.
  void add_slots(const std::vector<tf::Object>& objects, const std::vector<VertexId>& vertices) {
    std::map<VertexId, std::string> keys;
    for (KeyEntry& entry : walk_keys(graph_)) keys.try_emplace(entry.vertex, std::move(entry.key));
    uint64_t key_bytes = 0;
    for (VertexId id = 0; id < objects.size(); ++id) {
      if (objects[id].slots.empty() || vertices[id] == kNoId) continue;
      const VertexId state = graph_.add({.kind = VertexKind::kDict});
      link(vertices[id], graph_.vertices[vertices[id]].child("state") == kNoId ? "state" : "_slots",
           state);
      std::map<VertexId, VertexId> by_variable;
      for (const tf::Object::Slot& slot : objects[id].slots) {
        const auto key = keys.find(vertices[slot.variable]);
        if (key == keys.end() || objects[slot.vertex].attributes.size() != 1) continue;
        const auto [slots, is_new] = by_variable.try_emplace(slot.variable);
        if (is_new) {
          key_bytes += key->second.size();
          if (key_bytes > kMaxKeyBytes) throw UnsupportedError("its slots' keys are too long");
          link(state, key->second, slots->second = graph_.add({.kind = VertexKind::kDict}));
        }
        link(slots->second, slot.name, leaf(objects[slot.vertex].attributes[0].key));
      }
    }
  }

  // The entries that no object claims: all of a name-based checkpoint, or a registered saver's.
  // Slashes become dots, so that select and rename see segments, unless that name is in use.
  void add_named() {
    std::set<std::string> taken;
    for (const Edge& edge : graph_.vertices[kRoot].children) taken.insert(edge.name);
    for (const auto& [key, entry] : index_.entries) {
      if (key.starts_with('\0') || leaves_.contains(key)) continue;
      std::string name = key;
      std::ranges::replace(name, '/', '.');
      if (taken.contains(name) || index_.entries.contains(name)) name = key;
      if (graph_.vertices[kRoot].is_leaf() || !taken.insert(name).second) {
        passed_over_[key] = "it has no place in the object graph";
      } else {
        link(kRoot, std::move(name), leaf(key));
      }
    }
  }

  Location prefix_;
  tf::Index index_;
  std::map<uint32_t, uint32_t> shards_;  // To file numbers.
  std::map<std::string, VertexId> leaves_;
  uint64_t bytes_in_memory_ = 0;
  // Parallel to each tensor's pieces. Null for one that has passed its check.
  std::vector<std::vector<const tf::Entry*>> unchecked_;
};

}  // namespace

std::shared_ptr<Source> open_tensorflow(const Location& index) {
  return std::make_shared<TensorFlowSource>(index);
}

}  // namespace torchcairn
