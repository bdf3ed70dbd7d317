// Shared by the codec's source files.
#pragma once

#include <google/protobuf/arena.h>

#include <climits>

#include "base/limits.h"
#include "base/text.h"
#include "format/codec.h"
#include "torchcairn/errors.h"
#include "torchcairn/object_graph.pb.h"

namespace torchcairn {

inline void expect_sound(bool sound, const char* complaint) {
  if (!sound) throw CorruptionError(complaint);
}

DType stored_dtype_numbered(uint32_t number);

void to_proto(const Value& value, proto::Value& out, size_t depth = 0);
Value from_proto(const proto::Value& in, size_t depth = 0);
void to_proto(const Graph& graph, proto::TrackableObjectGraph& out, bool is_stored = false);
Graph from_proto(const proto::TrackableObjectGraph& in);

// A message on an arena of its own, which makes many small ones cheap to build and to free.
template <typename Message>
class Owned {
 public:
  Owned() = default;
  explicit Owned(std::string_view bytes) {
    expect_sound(bytes.size() <= INT_MAX &&
                     message_->ParseFromArray(bytes.data(), static_cast<int>(bytes.size())),
                 "it is not a valid protobuf message");
  }

  Message& operator*() { return *message_; }
  Message* operator->() { return message_; }

  std::string bytes() const {
    if (message_->ByteSizeLong() > kMaxSectionBytes) {
      throw UnsupportedError(
          formatted("the state's structure and plain values take more than {}. Keep bulk data in "
                    "tensors or assets",
                    size_text(kMaxSectionBytes)));
    }
    return message_->SerializeAsString();
  }

 private:
  google::protobuf::Arena arena_;
  Message* message_ = Message::default_instance().New(&arena_);
};

}  // namespace torchcairn
