#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/limits.h"
#include "base/text.h"
#include "torchcairn/distributed.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

// A TCPStore drops the connection for a value over 8 MiB, so long ones are stored in parts. The
// key itself holds "<number of further parts>:<first part>", and is set last.
constexpr size_t kPartSize = 4 * kMiB;

class StoreGroup : public Group {
 public:
  StoreGroup(c10::intrusive_ptr<c10d::Store> store, int rank, int size)
      : store_(std::move(store)), rank_(rank), size_(size) {
    if (!store_ || rank < 0 || rank >= size) {
      throw InvalidArgumentError(
          cat("a group needs a store, and rank ", rank, " is not one of ", size));
    }
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void set(const std::string& key, const std::string& value) override {
    const size_t further = value.size() / kPartSize;
    for (size_t part = 1; part <= further; ++part) {
      store_->set(part_key(key, part), value.substr(part * kPartSize, kPartSize));
    }
    store_->set(key, cat(further, ":", std::string_view(value).substr(0, kPartSize)));
  }

  std::optional<std::string> get(const std::string& key) override {
    const std::optional<std::string> head = peek(key);
    if (!head) return std::nullopt;
    const size_t colon = head->find(':');
    std::string value = head->substr(colon + 1);
    for (int64_t part = 1; part <= parse_int(head->substr(0, colon)); ++part) {
      const std::optional<std::string> more = peek(part_key(key, part));
      if (!more) return std::nullopt;
      value += *more;
    }
    return value;
  }

  bool contains(const std::string& key) override { return store_->check({key}); }

  void erase(const std::string& key) override {
    store_->deleteKey(key);
    for (size_t part = 1; contains(part_key(key, part)); ++part)
      store_->deleteKey(part_key(key, part));
  }

 private:
  static std::string part_key(const std::string& key, size_t part) {
    return cat(key, "/part", part);
  }

  // get() would block if the key went away after check(). A compare-and-set that cannot match
  // returns the value, or what was expected if there is none.
  std::optional<std::string> peek(const std::string& key) {
    const std::string absent = "torchcairn: there is no such key";
    std::string value = store_->compareSet(key, absent, absent);
    return value == absent ? std::nullopt : std::optional(std::move(value));
  }

  c10::intrusive_ptr<c10d::Store> store_;
  int rank_;
  int size_;
};

class ProcessGroupGroup final : public StoreGroup {
 public:
  explicit ProcessGroupGroup(const c10::intrusive_ptr<c10d::ProcessGroup>& group)
      : StoreGroup(group->getStore(), group->getRank(), group->getSize()), group_(group) {
    const std::vector<c10::Device> devices = group->getDeviceTypes();
    if (devices.empty() || std::ranges::any_of(devices, &c10::Device::is_cpu)) return;
    device_ = c10::Device(devices[0].type(), at::accelerator::getDeviceIndex());
  }

  bool broadcast(MutableBytes data, int root) override {
    const c10::intrusive_ptr<c10d::ProcessGroup> group = group_.lock();
    if (!group) return false;
    const at::Tensor host = at::from_blob(data.data(), {std::ssize(data)}, at::dtype(at::kByte));
    std::vector<at::Tensor> carried = {host.to(device_)};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    group->broadcast(carried, options)->wait();
    if (!device_.is_cpu()) host.copy_(carried[0]);
    return true;
  }

 private:
  // Weak, so that destroy_process_group() does destroy it, and on its own thread.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
  c10::Device device_ = at::kCPU;
};

}  // namespace

std::shared_ptr<Group> store_group(c10::intrusive_ptr<c10d::Store> store, int rank, int size) {
  return std::make_shared<StoreGroup>(std::move(store), rank, size);
}

std::shared_ptr<Group> process_group(const std::string& name) {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  try {
    group = c10d::resolve_process_group(name);
  } catch (const c10::Error&) {
    throw InvalidArgumentError(
        cat("there is no process group named ", quote(name), ". Pass a group's group_name"));
  }
  return std::make_shared<ProcessGroupGroup>(group);
}

}  // namespace torchcairn
