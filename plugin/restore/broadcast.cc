#include "restore/broadcast.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <set>

#include "base/limits.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// How the ranks have agreed to broadcast.
struct Route {
  size_t capacity = 0;
  Device* device = nullptr;   // Null unless every rank's group can broadcast on one.
  std::set<TensorId> direct;  // The tensors that every rank has on that device.
};

Device* device_of_group(GroupOperation& operation, const Replicas& replicas) {
  std::map<std::string, Device*> devices;
  for (const auto& [tensor, replica] : replicas) {
    if (Device* device = replica.array->device()) devices.emplace(device->name(), device);
  }
  if (devices.empty()) return nullptr;
  const auto names = std::views::keys(devices);
  const std::optional<std::string> chosen =
      operation.broadcast_device({names.begin(), names.end()});
  return chosen ? devices.at(*chosen) : nullptr;
}

Route agree_on_route(GroupOperation& operation, const Replicas& replicas,
                     const IoOptions& options) {
  Device* device = nullptr;
  const auto offer = [&] {
    device = device_of_group(operation, replicas);
    std::vector<TensorId> held;
    for (const auto& [tensor, replica] : replicas) {
      if (device != nullptr && device->holds(*replica.array)) held.push_back(tensor);
    }
    return Value::list_of(held);
  };
  std::map<int64_t, int> holders;
  const auto take = [&](int, const Value& held) {
    for (const Value& tensor : held.as_list()) ++holders[tensor.as_int()];
  };
  const auto decide = [&] {
    std::erase_if(holders, [&](const auto& each) { return each.second < operation.size(); });
    // Rank 0's budget sets the size, because all ranks must cut the slabs alike.
    return Value::list({std::bit_floor(std::min(options.memory_budget / 8, 16 * kMiB)),
                        Value::list_of(std::views::keys(holders))});
  };
  const Value agreed = operation.exchange<Value, Value>(
      Round::kMore, {.offer = offer, .take = take, .decide = decide});
  Route route{static_cast<size_t>(agreed.as_list()[0].as_int()), nullptr, {}};
  for (const Value& tensor : agreed.as_list()[1].as_list()) route.direct.insert(tensor.as_int());
  if (!route.direct.empty()) route.device = device;
  return route;
}

// Packs slabs into a buffer, so that small tensors travel together.
class SlabPacker {
 public:
  // Without `on_device`, the group broadcasts host memory.
  SlabPacker(GroupOperation& operation, size_t capacity, std::shared_ptr<DeviceBuffer> on_device)
      : operation_(operation), capacity_(capacity), on_device_(std::move(on_device)) {}

  // `are_direct` says that all are on the buffer's device.
  void broadcast_batch(const std::vector<Array*>& arrays, int root, bool are_direct) {
    std::vector<Slab> cargo;
    size_t used = 0;
    const auto send = [&] {
      are_direct ? send_direct(cargo, used, root) : send_through_host(cargo, used, root);
      cargo.clear();
      used = 0;
    };
    for (Array* array : arrays) {
      const size_t element = element_size(array->dtype());
      for_each_slab(whole(array->shape()), static_cast<int64_t>(capacity_ / element),
                    [&](const Box& slab) {
                      const size_t size = aligned_size(volume(slab.shape) * element);
                      if (used + size > capacity_) send();
                      cargo.push_back({array, slab, used});
                      used += size;
                    });
    }
    if (!cargo.empty()) send();
    pending_.wait();
  }

 private:
  struct Slab {
    Array* array;
    Box region;
    size_t offset;
  };

  void broadcast_on_device(size_t size, int root) {
    try {
      operation_.call_collective([buffer = on_device_, size, root](Group& group) {
        buffer->broadcast(group, size, root);
      });
    } catch (const GroupError&) {
      pending_.abandon();  // The broadcast may never end, and nothing is queued after it.
      throw;
    }
  }

  void send_direct(const std::vector<Slab>& cargo, size_t size, int root) {
    const bool sends = operation_.rank() == root;
    pending_.add(on_device_->bytes().device());
    for (const Slab& slab : cargo) {
      if (sends) on_device_->pack(*slab.array, slab.region, slab.offset);
    }
    broadcast_on_device(size, root);
    for (const Slab& slab : cargo) {
      if (!sends) on_device_->unpack(*slab.array, slab.region, slab.offset);
    }
  }

  void send_through_host(const std::vector<Slab>& cargo, size_t size, int root) {
    const bool sends = operation_.rank() == root;
    std::byte* buffer = host_buffer_for(cargo);
    const auto packed = [&](const Slab& slab) {
      return HostView::dense(buffer + slab.offset, slab.array->dtype(), slab.region.shape);
    };
    for (const Slab& slab : cargo) {
      if (sends) start_copy_out(*slab.array, slab.region, packed(slab), pending_);
    }
    pending_.wait();
    if (on_device_) {
      const Box all = whole({static_cast<int64_t>(size)});
      const HostView bytes = HostView::dense(buffer, DType::kUInt8, all.shape);
      if (sends) copy_in(on_device_->bytes(), all, bytes);
      broadcast_on_device(size, root);
      if (!sends) copy_out(on_device_->bytes(), all, bytes);
    } else {
      operation_.broadcast({buffer, size}, root);
    }
    for (const Slab& slab : cargo) {
      if (!sends) start_copy_in(*slab.array, slab.region, packed(slab), pending_);
    }
  }

  std::byte* host_buffer_for(const std::vector<Slab>& cargo) {
    Device* device = on_device_ ? on_device_->bytes().device() : nullptr;
    for (const Slab& slab : cargo) device = device != nullptr ? device : slab.array->device();
    if (device != nullptr && !pinned_) pinned_ = device->allocate_pinned(capacity_);
    return pinned_ ? pinned_.get() : pages_.reserve(capacity_);
  }

  GroupOperation& operation_;
  size_t capacity_;
  std::shared_ptr<DeviceBuffer> on_device_;
  Scratch pages_;
  HostMemory pinned_;
  PendingCopies pending_;
};

}  // namespace

void choose_readers(Replicas& replicas, const Graph& saved, int world_size) {
  std::vector<uint64_t> loads(world_size);
  for (auto& [tensor, replica] : replicas) {
    const auto idlest = std::ranges::min_element(loads);
    replica.reader = static_cast<int>(idlest - loads.begin());
    *idlest += saved.tensors[tensor].stored_bytes();
  }
}

void broadcast_arrays(GroupOperation& operation, const Replicas& replicas,
                      const IoOptions& options) {
  const Route route = agree_on_route(operation, replicas, options);
  std::shared_ptr<DeviceBuffer> on_device;
  if (route.device != nullptr)
    operation.all(Round::kMore, [&] { on_device = route.device->make_buffer(route.capacity); });
  SlabPacker packer(operation, route.capacity, on_device);
  for (int root = 0; root < operation.size(); ++root) {
    for (const bool are_direct : {true, false}) {
      std::vector<Array*> arrays;
      for (const auto& [tensor, replica] : replicas) {
        if (replica.reader == root && route.direct.contains(tensor) == are_direct)
          arrays.push_back(replica.array);
      }
      packer.broadcast_batch(arrays, root, are_direct);
    }
  }
  operation.all(Round::kLast, [] {});
}

}  // namespace torchcairn
