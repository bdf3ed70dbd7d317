#pragma once

#include "engine/tensor_slice.h"
#include "interop/convert/chosen_part.h"
#include "storage/location.h"

namespace torchcairn {

// The selected part of a source, as state whose tensors are read when they are written. The source
// and the options must outlive it.
class Conversion {
 public:
  struct Leaf {
    std::string key;
    const Vertex* vertex;
  };

  Conversion(Source& source, const ConvertRequest& options);

  Source& source() const { return source_; }
  const ConvertRequest& options() const { return options_; }
  // The writer's share of the memory budget.
  const IoOptions& io() const { return io_; }
  const LiveState& state() const { return state_; }
  const TensorSpec& spec(TensorId tensor) const { return state_.graph.tensors[tensor]; }

  // The lone key in `select`, if all that is converted lies below it.
  const std::optional<std::string>& lone_key() const { return chosen_.lone_key; }
  // What the written names lack of the source's keys, where that is one prefix.
  std::string dropped_key() const { return chosen_.lone_key.value_or(chosen_.weights_key); }
  // For an export: see ChosenPart.
  const std::string& model_class() const { return chosen_.model_class; }
  const std::string& inner_model() const { return chosen_.inner_model; }
  // The source's assets that are to be carried over.
  const std::vector<AssetFile>& assets() const { return assets_; }

  // Each key of a tensor or a value, in the order of a state dict.
  std::vector<Leaf> leaves() const;

  // Divides tensors, in order, among files of at most the shard size. There is at least one.
  std::vector<std::vector<TensorId>> shards(const std::vector<TensorId>& tensors) const;

  // Throws UnsupportedError if `file` cannot hold these tensors.
  void check_room(const Location& file, const std::vector<TensorId>& tensors) const;

  // Call once, before writing these tensors.
  void start(const std::vector<TensorId>& tensors);
  // Different streams may be used at once. `observe` sees all of the tensor's bytes.
  void write(
      TensorId tensor, SliceStream& stream,
      const std::function<void(Bytes)>& observe = [](Bytes) {}) const;

  // For what the target cannot hold. It reports a value, and refuses to do without a tensor.
  void leave_out(const Leaf& leaf, const std::string& reason);
  // Reports the source's metadata, step record and assets, for a target with no place for them.
  void leave_out_metadata();
  void leave_out_record();
  void leave_out_assets();

  ConvertReport report;

 private:
  void choose_assets();

  Source& source_;
  const ConvertRequest& options_;
  IoOptions io_;
  ChosenPart chosen_;
  LiveState state_;
  std::vector<AssetFile> assets_;
};

// Throws InvalidArgumentError.
void check_options(const ConvertRequest& options);

[[noreturn]] void refuse_to_drop(std::string_view key, std::string_view reason);

// All of a conversion's tensors.
std::vector<TensorId> all_tensors(const Conversion& conversion);

// Whether the text is valid UTF-8 without non-ASCII control characters. Both safetensors and
// TensorFlow require UTF-8 names.
bool is_utf8(std::string_view text);

// Creates `file`, lets `fill` add to it, and finishes it. Bytes that are added as such must outlive
// this call.
void stream_to(const Location& file, const Workload& workload,
               const std::function<void(SliceStream&)>& fill);

}  // namespace torchcairn
