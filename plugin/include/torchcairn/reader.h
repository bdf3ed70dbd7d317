// Reads single tensors of a checkpoint, or parts of them.
//
//   const torchcairn::Reader reader = torchcairn::open(path);
//   const at::Tensor rows = reader.tensor("model.embedding.weight").slice(0, 100, 200).read();
#pragma once

#include "torchcairn/info.h"
#include "torchcairn/options.h"
#include "torchcairn/state.h"

namespace torchcairn {

class OpenCheckpoint;

struct ReaderOptions {
  std::string step = "latest";  // Of a run. Or "best", or a number.
  std::string device = "cpu";
  std::optional<int64_t> ranks{};  // How many have written slices of safetensors files.
  IoOptions io{};
};

// A saved tensor, or a part of one, that has not been read.
class TORCHCAIRN_API LazyTensor {
 public:
  const Shape& shape() const { return part_.shape; }
  DType dtype() const { return dtype_; }

  // As at::Tensor::slice(): negative numbers count from the end, and the range is cut to fit.
  LazyTensor slice(int64_t axis, int64_t start, int64_t end = INT64_MAX) const;
  // Reads and verifies only this part.
  at::Tensor read() const;

 private:
  friend class Reader;
  LazyTensor(std::shared_ptr<OpenCheckpoint> checkpoint, std::string key);

  std::shared_ptr<OpenCheckpoint> checkpoint_;
  std::string key_;
  DType dtype_ = DType::kUInt8;
  Box part_;
};

// Thread-safe. It and its tensors keep the files open, so on a local disk they outlive the pruning
// of their step.
class TORCHCAIRN_API Reader {
 public:
  std::string path() const;
  // The keys and the plain values.
  const CheckpointInfo& info() const;

  // Each throws NotFoundError.
  LazyTensor tensor(const std::string& key) const;
  const Value& value(const std::string& key) const;
  std::string asset(const std::string& name) const;

 private:
  friend Reader open(const std::string& path, const ReaderOptions& options);
  explicit Reader(std::shared_ptr<OpenCheckpoint> checkpoint)
      : checkpoint_(std::move(checkpoint)) {}

  std::shared_ptr<OpenCheckpoint> checkpoint_;
};

// Opens a checkpoint of any format, or a run's step, without reading its tensors.
TORCHCAIRN_API Reader open(const std::string& path, const ReaderOptions& options = {});

}  // namespace torchcairn
