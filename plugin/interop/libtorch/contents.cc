#include "interop/libtorch/contents.h"

#include "base/limits.h"
#include "base/text.h"
#include "layout/box.h"
#include "torchcairn/errors.h"

namespace torchcairn::libtorch {

Place Contents::enter(const Place& parent, std::string_view name) {
  if (parent.depth >= kMaxGraphDepth)
    throw UnsupportedError("it nests too deeply, or contains itself");
  if (++steps_ > kMaxNodes)
    throw UnsupportedError(formatted("it holds more than {} things", kMaxNodes));
  spend(parent.key.size() + name.size());
  return {join_keys(parent.key, name), parent.depth + 1};
}

void Contents::spend(size_t bytes) {
  bytes_ += bytes;
  if (bytes_ > kMaxKeyBytes)
    throw UnsupportedError(
        formatted("its keys and values take more than {}", size_text(kMaxKeyBytes)));
}

NodeId Contents::add_module(std::string type_name) {
  spend(type_name.size());
  return graph.add(
      {.kind = NodeKind::kModule, .value = Value::dict({}), .type_name = std::move(type_name)});
}

NodeId Contents::add_view(View view, const std::string& key) {
  if (!view.is_valid()) {
    throw CorruptionError(
        formatted("{} does not lie within the record {}", key_text(key), quote(view.record->name)));
  }
  if (volume(view.shape) == 0)
    return add_tensor({.dtype = view.dtype, .shape = view.shape, .strides = view.strides});
  const auto [known, is_new] = known_.try_emplace(
      {view.record, view.dtype, view.offset, view.shape, view.strides}, views.size());
  return is_new ? add_tensor(std::move(view)) : graph.add_tensor_node(known->second);
}

NodeId Contents::add_scalar(DType dtype, std::string bytes) {
  return add_tensor({.dtype = dtype, .literal = std::move(bytes)});
}

NodeId Contents::add_stand_in(const std::string& key, const std::string& reason) {
  spend(reason.size());
  unreadable[key] = stand_ins[key] = reason;
  return graph.add_value(Value());
}

NodeId Contents::add_tensor(View view) {
  views.push_back(std::move(view));
  return graph.add_tensor_node(views.size() - 1);
}

}  // namespace torchcairn::libtorch
