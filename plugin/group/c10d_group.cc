#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <atomic>
#include <cstring>

#include "base/language.h"
#include "base/limits.h"
#include "base/process_local.h"
#include "base/text.h"
#include "torchcairn/distributed.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

using StorePointer = c10::intrusive_ptr<c10d::Store>;
using ProcessGroupPointer = c10::intrusive_ptr<c10d::ProcessGroup>;

// A TCPStore drops the connection for a value over 8 MiB, so long ones are stored in parts. The
// key itself holds "<number of further parts>:<first part>", and is set last.
constexpr size_t kPartSize = 4 * kMiB;

// A TCPStore's client serves one call at a time, and the training thread may wait in one for
// minutes. So torchcairn connects once more. The other stores wait without a lock, and are shared.
class Connection {
 public:
  StorePointer to(const StorePointer& store) {
    auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
    const StorePointer inner =
        prefixed == nullptr ? store : prefixed->getUnderlyingNonPrefixStore();
    if (dynamic_cast<c10d::TCPStore*>(inner.get()) == nullptr) return store;
    const std::scoped_lock lock(mutex_);
    if (!clone_) clone_ = store->clone();
    return clone_;
  }

  // Call after a failure: a late answer could be mistaken for the answer to the next request.
  void drop() {
    const std::scoped_lock lock(mutex_);
    clone_.reset();
  }

 private:
  std::mutex mutex_;
  StorePointer clone_;
};

class StoreGroup : public Group {
 public:
  StoreGroup(StorePointer store, int rank, int size, std::string key_suffix = "",
             std::shared_ptr<Connection> connection = std::make_shared<Connection>())
      : store_(std::move(store)),
        connection_(std::move(connection)),
        rank_(rank),
        size_(size),
        key_suffix_(std::move(key_suffix)) {
    if (!store_ || rank < 0 || rank >= size) {
      throw InvalidArgumentError(
          formatted("a group needs a store, and rank {} is not one of {}", rank, size));
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void set(const std::string& key, const std::string& value) override {
    use([&](c10d::Store& store) { store.set(part_key(key), set_tail(store, key, value)); });
  }

  void set_all(const std::vector<std::string>& keys,
               const std::vector<std::string>& values) override {
    use([&](c10d::Store& store) {
      std::vector<std::vector<uint8_t>> heads;
      for (size_t i = 0; i < keys.size(); ++i) {
        const std::string head = set_tail(store, keys[i], values[i]);
        heads.emplace_back(head.begin(), head.end());
      }
      store.multiSet(head_keys(keys), heads);
    });
  }

  std::optional<std::string> set_if_absent(const std::string& key,
                                           const std::string& value) override {
    return use([&](c10d::Store& store) {
      const std::string head = set_tail(store, key, value);
      const std::string present = store.compareSet(part_key(key), "", head);
      return present == head ? std::nullopt : with_tail(store, key, present);
    });
  }

  std::optional<std::string> get(const std::string& key) override {
    return use([&](c10d::Store& store) {
      const std::optional<std::string> head = peek(store, part_key(key));
      return head ? with_tail(store, key, *head) : std::nullopt;
    });
  }

  std::optional<std::vector<std::string>> get_all(const std::vector<std::string>& keys) override {
    return use([&](c10d::Store& store) -> std::optional<std::vector<std::string>> {
      const std::vector<std::string> stored = head_keys(keys);
      if (!store.check(stored)) return std::nullopt;
      std::vector<std::string> values;
      for (const std::vector<uint8_t>& head : store.multiGet(stored)) {
        auto value = with_tail(store, keys[values.size()], {head.begin(), head.end()});
        if (!value) return std::nullopt;
        values.push_back(std::move(*value));
      }
      return values;
    });
  }

  bool contains(const std::string& key) override {
    return use([&](c10d::Store& store) { return store.check({part_key(key)}); });
  }

  // The key itself goes last: the store's host may exit as soon as it is gone.
  void erase(const std::string& key) override {
    use([&](c10d::Store& store) {
      for (size_t part = 1; has_met_parts_ && store.check({part_key(key, part)}); ++part)
        store.deleteKey(part_key(key, part));
      store.deleteKey(part_key(key));
    });
  }

 private:
  template <typename Work>
  std::invoke_result_t<Work, c10d::Store&> use(const Work& work) {
    try {
      return work(*connection_->to(store_));
    } catch (const std::exception& error) {
      connection_->drop();
      const auto says = [&](const char* text) {
        return std::strstr(error.what(), text) != nullptr;
      };
      if (!says("pure virtual") && !says("Not implemented")) throw;
      throw UnsupportedError(
          "the process group has no working store, as under the MPI backend. Make a TCPStore or a "
          "FileStore, and pass " +
          spelt("group=torchcairn.store_group(store, rank, size)",
                ".group = torchcairn::store_group(store, rank, size)"));
    }
  }

  std::string part_key(const std::string& key, size_t part = 0) const {
    return part == 0 ? key + key_suffix_ : formatted("{}{}/part{}", key, key_suffix_, part);
  }

  std::vector<std::string> head_keys(std::vector<std::string> keys) const {
    for (std::string& key : keys) key = part_key(key);
    return keys;
  }

  // Stores the further parts, and returns what the key itself is to hold.
  std::string set_tail(c10d::Store& store, const std::string& key, const std::string& value) const {
    const size_t further = value.size() / kPartSize;
    if (further > 0) has_met_parts_ = true;
    for (size_t part = 1; part <= further; ++part)
      store.set(part_key(key, part), value.substr(part * kPartSize, kPartSize));
    return formatted("{}:{}", further, std::string_view(value).substr(0, kPartSize));
  }

  std::optional<std::string> with_tail(c10d::Store& store, const std::string& key,
                                       const std::string& head) const {
    const size_t colon = head.find(':');
    std::string value = head.substr(colon + 1);
    for (int64_t part = 1; part <= parse_int(head.substr(0, colon)); ++part) {
      has_met_parts_ = true;
      const std::optional<std::string> more = peek(store, part_key(key, part));
      if (!more) return std::nullopt;
      value += *more;
    }
    return value;
  }

  // get() would block if the key went away after check(). A compare-and-set that cannot match
  // returns the value, or what was expected if there is none.
  static std::optional<std::string> peek(c10d::Store& store, const std::string& key) {
    const std::string absent = "torchcairn: there is no such key";
    std::string value = store.compareSet(key, absent, absent);
    return value == absent ? std::nullopt : std::optional(std::move(value));
  }

  StorePointer store_;  // On its host, this keeps the server running.
  std::shared_ptr<Connection> connection_;
  int rank_;
  int size_;
  std::string key_suffix_;
  mutable std::atomic<bool> has_met_parts_ = false;  // Until then, erasing takes one request.
};

// Some versions of split_group() give sibling groups one name, and so the same keys. They have no
// member in common, so the first tells them apart.
std::string first_member_of(const ProcessGroupPointer& group) {
  try {
    const auto members = group->getDefaultBackend()->getBackendOptions()->global_ranks_in_group;
    return members.empty() ? "" : formatted("@{}", members[0]);
  } catch (const c10::Error&) {
    return "";  // A group without a backend, or a backend without options, cannot be split.
  }
}

at::Tensor tensor_over(MutableBytes data, c10::Device device) {
  return at::from_blob(
      data.data(), {std::ssize(data)}, [](void*) {}, at::dtype(at::kByte).device(device), device);
}

class ProcessGroupGroup final : public StoreGroup {
 public:
  ProcessGroupGroup(const ProcessGroupPointer& group, std::shared_ptr<Connection> connection)
      : StoreGroup(group->getStore(), group->getRank(), group->getSize(), first_member_of(group),
                   std::move(connection)),
        group_(group) {
    for (const c10::Device& device : group->getDeviceTypes()) {
      // Gloo takes a GPU's tensors too, but only to copy them to the host.
      if (device.is_cpu()) {
        takes_host_memory_ = true;
      } else if (group->getBackend(device.type())->getBackendName() != "gloo") {
        accelerator_ = device.type();
      }
    }
    bound_ = group->getBoundDeviceId();
    if (accelerator_ && !takes_host_memory_ && !bound_)
      current_ = c10::Device(*accelerator_, at::accelerator::getDeviceIndex());
  }

  bool broadcast(MutableBytes data, int root) override {
    const ProcessGroupPointer group = group_.lock();
    if (!group || !group->hasBackends()) return false;
    const at::Tensor host = tensor_over(data, at::kCPU);
    const at::Tensor carried = takes_host_memory_ ? host : host.to(bound_.value_or(current_));
    send(*group, carried, root);
    if (!carried.is_cpu()) host.copy_(carried);
    return true;
  }

  std::optional<std::string> broadcast_device(const std::vector<std::string>& devices) override {
    std::optional<std::string> found;
    for (const std::string& name : devices) {
      const c10::Device device(name);
      if (device.type() != accelerator_ || device != bound_.value_or(device)) continue;
      if (!found || device == current_) found = name;
    }
    return found;
  }

  void broadcast_on(const std::string& device, MutableBytes data, int root) override {
    const ProcessGroupPointer group = group_.lock();
    if (!group) throw GroupError("the process group was destroyed during the restore");
    send(*group, tensor_over(data, c10::Device(device)), root);
  }

 private:
  static void send(c10d::ProcessGroup& group, const at::Tensor& tensor, int root) {
    std::vector<at::Tensor> carried = {tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    group.broadcast(carried, options)->wait();
  }

  // Weak, so that destroy_process_group() really destroys the group, on the thread that calls it.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  bool takes_host_memory_ = false;
  std::optional<c10::DeviceType> accelerator_;
  std::optional<c10::Device> bound_;  // The backend refuses any other device.
  c10::Device current_ = at::kCPU;
};

class BackendTransport final : public Transport {
 public:
  explicit BackendTransport(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  void send(Bytes data, int to, int tag) override {
    std::vector tensors = {
        tensor_over({const_cast<std::byte*>(data.data()), data.size()}, at::kCPU)};
    backend_->send(tensors, to, tag)->wait(kForEver);
  }

  void receive(MutableBytes data, int from, int tag) override {
    std::vector tensors = {tensor_over(data, at::kCPU)};
    backend_->recv(tensors, from, tag)->wait(kForEver);
  }

 private:
  // When one of its waits times out, gloo closes all connections, those of later saves too.
  static constexpr std::chrono::years kForEver{10};

  c10::intrusive_ptr<c10d::Backend> backend_;
};

ProcessGroupPointer registered_group(const std::string& name) {
  try {
    return c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    throw InvalidArgumentError(
        formatted("there is no process group named {}. Pass a group's group_name", quote(name)));
  }
}

// Keeps a connection for as long as its process group lives, and shares a Group that is in use.
class KnownGroups {
 public:
  std::shared_ptr<Group> find_or_make(const ProcessGroupPointer& group) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(known_, [](const auto& entry) { return entry.second.process_group.expired(); });
    Known& known = known_.try_emplace(group.get(), group).first->second;
    std::shared_ptr<Group> shared = known.group.lock();
    if (!shared)
      known.group = shared = std::make_shared<ProcessGroupGroup>(group, known.connection);
    return shared;
  }

 private:
  struct Known {
    explicit Known(const ProcessGroupPointer& group) : process_group(group) {}

    c10::weak_intrusive_ptr<c10d::ProcessGroup> process_group;
    std::shared_ptr<Connection> connection = std::make_shared<Connection>();
    std::weak_ptr<Group> group;
  };

  std::mutex mutex_;
  std::map<const c10d::ProcessGroup*, Known> known_;
};

}  // namespace

std::shared_ptr<Group> store_group(StorePointer store, int rank, int size) {
  return std::make_shared<StoreGroup>(std::move(store), rank, size);
}

std::shared_ptr<Group> process_group(const std::string& name) {
  return process_local<KnownGroups>().find_or_make(registered_group(name));
}

std::shared_ptr<Transport> process_group_transport(const std::string& name) {
  const ProcessGroupPointer group = registered_group(name);
  if (std::ranges::none_of(group->getDeviceTypes(), &c10::Device::is_cpu)) {
    throw InvalidArgumentError(formatted(
        "the process group {} cannot send from the CPU. Make one with gloo", quote(name)));
  }
  return std::make_shared<BackendTransport>(group->getBackend(c10::DeviceType::CPU));
}

}  // namespace torchcairn
