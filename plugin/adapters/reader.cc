#include "torchcairn/reader.h"

#include <mutex>

#include "adapters/tensors.h"
#include "base/text.h"
#include "graph/tensor_finder.h"
#include "interop/open.h"
#include "layout/box.h"
#include "restore/load.h"

namespace torchcairn {

class OpenCheckpoint {
 public:
  OpenCheckpoint(const std::string& path, const ReaderOptions& options)
      : io_(options.io), make_array_(tensor_factory(options.device)) {
    const Location location = locate({path, options.step}).location;
    source_ = open_found(location, find_checkpoint(location), {.ranks = options.ranks});
    source_->hold();
    source_->graph();
  }

  std::string path() const { return source_->path(); }

  const CheckpointInfo& info() {
    const std::scoped_lock lock(mutex_);
    if (!info_) info_ = inspect_checkpoint([this] { return source_; });
    return *info_;
  }

  const Value& value(const std::string& key) {
    const auto found = info().values.find(key);
    const std::scoped_lock lock(mutex_);
    source_->check_readable(Selection({key}));
    if (found == info_->values.end()) refuse("value", key);
    return found->second;
  }

  std::string asset(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    return load_asset([this] { return source_; }, name).contents;
  }

  TensorSpec spec(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    return source_->graph().tensors[tensor_at(key)];
  }

  at::Tensor read(const std::string& key, const Box& part) {
    const std::scoped_lock lock(mutex_);
    ReadRequest request{tensor_at(key), key};
    if (volume(part.shape) > 0) request.blocks = {{part, Shape(part.shape.size())}};
    return tensor_of(*load_blocks(*source_, std::move(request), part.shape, io_, make_array_));
  }

 private:
  TensorId tensor_at(const std::string& key) {
    const TensorId tensor = tensors_.find(source_->graph(), key);
    if (tensor != kNoId) return tensor;
    source_->check_readable(Selection({key}));
    refuse("tensor", key);
  }

  [[noreturn]] void refuse(std::string_view kind, const std::string& key) const {
    throw NotFoundError(
        formatted("{} has no {} {}. info() lists its keys", quote(path()), kind, quote(key)));
  }

  IoOptions io_;
  ArrayFactory make_array_;
  std::mutex mutex_;
  std::shared_ptr<Source> source_;
  TensorFinder tensors_;
  std::optional<CheckpointInfo> info_;
};

LazyTensor::LazyTensor(std::shared_ptr<OpenCheckpoint> checkpoint, std::string key)
    : checkpoint_(std::move(checkpoint)), key_(std::move(key)) {
  const TensorSpec spec = checkpoint_->spec(key_);
  dtype_ = spec.dtype;
  part_ = whole(spec.shape);
}

LazyTensor LazyTensor::slice(int64_t axis, int64_t start, int64_t end) const {
  const int64_t rank = std::ssize(shape());
  if (axis < -rank || axis >= rank) {
    throw InvalidArgumentError(
        formatted("{} has the shape {}, and no axis {}", quote(key_), shape_text(shape()), axis));
  }
  if (axis < 0) axis += rank;
  const auto within = [length = shape()[axis]](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + length : index, 0, length);
  };
  LazyTensor part = *this;
  part.part_.origin[axis] += within(start);
  part.part_.shape[axis] = std::max<int64_t>(within(end) - within(start), 0);
  return part;
}

at::Tensor LazyTensor::read() const { return checkpoint_->read(key_, part_); }

std::string Reader::path() const { return checkpoint_->path(); }
const CheckpointInfo& Reader::info() const { return checkpoint_->info(); }
LazyTensor Reader::tensor(const std::string& key) const { return {checkpoint_, key}; }
const Value& Reader::value(const std::string& key) const { return checkpoint_->value(key); }
std::string Reader::asset(const std::string& name) const { return checkpoint_->asset(name); }

Reader open(const std::string& path, const ReaderOptions& options) {
  return Reader(std::make_shared<OpenCheckpoint>(path, options));
}

}  // namespace torchcairn
