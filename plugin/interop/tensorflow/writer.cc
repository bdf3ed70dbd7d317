#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "interop/convert/staging.h"
#include "interop/tensorflow/bundle.h"
#include "interop/tensorflow/crc32c.h"
#include "interop/tensorflow/tensorflow.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string escaped(std::string_view name) {
  std::string out;
  for (const char character : name) {
    out += character == '.' ? ".." : character == '/' ? ".S" : std::string(1, character);
  }
  return out;
}

// The bytes of a scalar variable for a value, or nothing if it is no number and no string.
std::optional<std::string> encode_scalar(const Value& value, tf::Entry& entry) {
  if (value.kind() == Value::Kind::kString && (value.type().empty() || value.type() == "bytes"))
    return tf::encode_string(value.as_string(), entry);
  const auto fixed = [&](DType dtype, auto number) {
    std::string bytes;
    append_fixed(bytes, number);
    entry = {.type = *tf::type_of(dtype),
             .size = bytes.size(),
             .masked_crc = masked(extend_crc32c(0, bytes_of(bytes)))};
    return bytes;
  };
  if (value.kind() == Value::Kind::kBool) return fixed(DType::kBool, value.as_bool());
  if (value.kind() == Value::Kind::kInt) return fixed(DType::kInt64, value.as_int());
  if (value.kind() == Value::Kind::kDouble) return fixed(DType::kFloat64, value.as_double());
  return std::nullopt;
}

class TensorFlowWriter final : public FormatWriter {
 public:
  explicit TensorFlowWriter(Conversion& conversion)
      : conversion_(conversion), variables_(conversion.state().tensors.size()) {
    const std::vector<Conversion::Leaf> leaves = conversion.leaves();
    for (const Conversion::Leaf& leaf : leaves) leaf_keys_.insert(leaf.key);
    for (const Conversion::Leaf& leaf : leaves) {
      if (!is_utf8(leaf.key)) {
        conversion.leave_out(leaf, "TensorFlow does not allow the name");
      } else if (leaf.vertex->kind == VertexKind::kTensor) {
        add_tensor(leaf.key, leaf.vertex->tensor);
      } else {
        add_value(leaf.key, leaf.vertex->value);
      }
    }
    tf::Entry graph;
    const std::string stored = tf::encode_string(tf::encode_objects(objects_), graph);
    add_scalar(std::string(tf::kGraphKey), graph, stored);
    conversion.leave_out_metadata();
    conversion.leave_out_record();
    conversion.leave_out_assets();
  }

  void write(const Location& prefix) override {
    if (prefix.stat()) {  // Opening the prefix would find this, not the new files.
      throw AlreadyExistsError(formatted(
          "{} exists. The destination is the start of the new files' names, such as 'export/ckpt'",
          prefix.quoted()));
    }
    const std::vector<std::vector<TensorId>> shards = conversion_.shards(tensors_);
    index_.shard_count = static_cast<uint32_t>(shards.size());
    std::vector<std::string> files;
    for (uint32_t shard = 0; shard < shards.size(); ++shard)
      files.push_back(prefix.name() + tf::data_suffix(shard, index_.shard_count));
    files.push_back(tf::index_name(prefix.name()));

    for (const std::vector<TensorId>& shard : shards) conversion_.check_room(prefix, shard);
    Staging staging(prefix.directory(), files);
    conversion_.start(tensors_);
    const Workload workload = Workload::plan_converting(conversion_.io(), prefix.fs().traits());
    parallel_for(shards.size(), workload.threads, [&](size_t shard, size_t) {
      stream_to(staging.file(shard), workload, [&](SliceStream& stream) {
        fill_shard(stream, static_cast<uint32_t>(shard), shards[shard]);
      });
    });
    write_file(staging.file(shards.size()), tf::encode_index(index_));
    staging.publish();
  }

 private:
  struct Variable {
    VertexId object = kNoId;
    tf::Entry* entry = nullptr;
  };

  // The names of the edges to a leaf. A variable has no children, so "w.m" beside "w" stays whole.
  std::vector<std::string_view> path_to(std::string_view key) const {
    std::vector<std::string_view> path;
    if (key.empty() && leaf_keys_.size() == 1) return path;
    size_t start = 0;
    for (size_t dot = key.find('.'); dot != key.npos && !leaf_keys_.contains(key.substr(0, dot));
         dot = key.find('.', start)) {
      path.push_back(key.substr(start, dot - start));
      start = dot + 1;
    }
    path.push_back(key.substr(start));
    return path;
  }

  VertexId child(VertexId parent, std::string_view name, VertexId wanted) {
    const auto fresh = static_cast<VertexId>(objects_.size());
    const auto [known, is_new] =
        children_.try_emplace({parent, std::string(name)}, wanted == kNoId ? fresh : wanted);
    if (is_new) objects_[parent].children.push_back({std::string(name), known->second});
    if (known->second == fresh) objects_.emplace_back();
    return known->second;
  }

  // Links `object` into the graph under `key`, and returns it. For kNoId it makes a new one.
  VertexId attach(std::string_view key, VertexId object) {
    const std::vector<std::string_view> path = path_to(key);
    VertexId at = kRoot;
    for (size_t i = 0; i < path.size(); ++i)
      at = child(at, path[i], i + 1 == path.size() ? object : kNoId);
    return at;
  }

  // Returns the key of the variable's entry.
  std::string make_variable(VertexId object, const std::string& key) {
    std::vector<std::string> names;
    for (const std::string_view name : path_to(key)) names.push_back(escaped(name));
    std::string stored = formatted("{}/.ATTRIBUTES/{}", join(names, "/"), tf::kVariableAttribute);
    objects_[object].attributes.push_back({std::string(tf::kVariableAttribute), stored, key});
    return stored;
  }

  void add_tensor(const std::string& key, TensorId tensor) {
    const TensorSpec& spec = conversion_.spec(tensor);
    const std::optional<int> type = tf::type_of(spec.dtype);
    if (!type) {
      refuse_to_drop(key, formatted("TensorFlow has no {}", dtype_name(spec.dtype)));
      return;
    }
    Variable& variable = variables_[tensor];
    variable.object = attach(key, variable.object);
    if (variable.entry != nullptr) return;
    variable.entry = &index_.entries[make_variable(variable.object, key)];
    *variable.entry = {.type = *type, .shape = spec.shape, .size = spec.stored_bytes()};
    tensors_.push_back(tensor);
  }

  void add_value(const std::string& key, const Value& value) {
    tf::Entry entry;
    if (const std::optional<std::string> stored = encode_scalar(value, entry)) {
      add_scalar(make_variable(attach(key, kNoId), key), entry, *stored);
    } else {
      conversion_.report.left_out[key] = "TensorFlow holds only tensors, numbers and strings";
    }
  }

  void add_scalar(const std::string& key, tf::Entry entry, std::string_view stored) {
    entry.offset = scalars_.size();
    index_.entries[key] = std::move(entry);
    scalars_ += stored;
  }

  void fill_shard(SliceStream& stream, uint32_t shard, const std::vector<TensorId>& tensors) const {
    uint64_t offset = shard == 0 ? scalars_.size() : 0;
    stream.add(bytes_of(scalars_).first(offset));
    for (const TensorId tensor : tensors) {
      uint32_t crc = 0;
      conversion_.write(tensor, stream, [&](Bytes bytes) { crc = extend_crc32c(crc, bytes); });
      tf::Entry& entry = *variables_[tensor].entry;
      entry.shard = shard;
      entry.offset = offset;
      entry.masked_crc = masked(crc);
      offset += entry.size;
    }
  }

  Conversion& conversion_;
  std::set<std::string, std::less<>> leaf_keys_;
  std::vector<tf::Object> objects_{1};
  std::map<std::pair<VertexId, std::string>, VertexId> children_;
  std::vector<Variable> variables_;  // By tensor id.
  std::vector<TensorId> tensors_;    // In the order of writing.
  std::string scalars_;              // At the start of the first data file.
  tf::Index index_;
};

}  // namespace

std::unique_ptr<FormatWriter> tensorflow_writer(Conversion& conversion) {
  return std::make_unique<TensorFlowWriter>(conversion);
}

}  // namespace torchcairn
