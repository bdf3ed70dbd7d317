#include "group/store_transport.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// The receiver erases the key, and the sender waits for that, so the store holds one part a line.
class StoreTransport final : public Transport {
 public:
  explicit StoreTransport(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  void send(Bytes data, int to, int tag) override {
    const std::string key = key_for(group_->rank(), to, tag);
    group_->set(key, {reinterpret_cast<const char*>(data.data()), data.size()});
    await([&] { return !group_->contains(key); });
  }

  void receive(MutableBytes data, int from, int tag) override {
    const std::string key = key_for(from, group_->rank(), tag);
    std::optional<std::string> part;
    await([&] { return (part = group_->get(key)).has_value(); });
    if (part->size() != data.size()) throw GroupError("a part of a file has the wrong size");
    std::ranges::copy(bytes_of(*part), data.begin());
    group_->erase(key);
  }

 private:
  static std::string key_for(int from, int to, int tag) {
    return formatted("torchcairn/parts/{}/{}/{}", tag, from, to);
  }

  static void await(const std::function<bool()>& ready) {
    for (const Stopwatch waited; !ready();)
      sleep_unless_cancelled(std::clamp(waited.seconds() / 8, 1e-4, 0.05));
  }

  std::shared_ptr<Group> group_;
};

}  // namespace

std::shared_ptr<Transport> store_transport(std::shared_ptr<Group> group) {
  return std::make_shared<StoreTransport>(std::move(group));
}

}  // namespace torchcairn
