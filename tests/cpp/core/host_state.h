// Live state without PyTorch: a dict of int32 tensors in host memory.
#pragma once

#include <list>
#include <numeric>
#include <thread>

#include "core/host_arrays.h"
#include "interop/open.h"
#include "layout/box.h"
#include "restore/load.h"
#include "save/save.h"
#include "support.h"
#include "torchcairn/logging.h"

namespace torchcairn::test {

using Elements = std::vector<int32_t>;

class HostState {
 public:
  HostState() { state_.graph.add({.kind = VertexKind::kDict}); }

  // Element i of the whole tensor is first + i.
  Elements& add(const std::string& key, const Shape& shape, int32_t first) {
    return add(key, Sharding{shape, shape, whole_blocks(shape), ""}, first);
  }

  Elements& add(const std::string& key, const Sharding& sharding, int32_t first) {
    Elements& elements = memory_.emplace_back(volume(sharding.local_shape));
    const Shape global_strides = dense_strides(sharding.global_shape);
    const Shape local_strides = dense_strides(sharding.local_shape);
    for (const Block& block : sharding.blocks) {
      const int64_t row = block.box.shape.empty() ? 1 : block.box.shape.back();
      for_each_slab(block.box, row, [&](const Box& slab) {
        const int64_t local =
            offset_of(translate(slab, block.box.origin, block.local_origin).origin, local_strides);
        std::iota(&elements[local], &elements[local] + row,
                  first + offset_of(slab.origin, global_strides));
      });
    }
    auto array = std::make_shared<HostArray>(reinterpret_cast<std::byte*>(elements.data()),
                                             DType::kInt32, sharding.local_shape);
    const TensorId tensor = state_.add_tensor({array, std::make_shared<Sharding>(sharding)});
    state_.graph.link(kRoot, key, state_.graph.add_tensor_vertex(tensor));
    return elements;
  }

  // A float32 parameter with these bits.
  Elements& add_parameter(const std::string& key, const Elements& bits) {
    Elements& elements = memory_.emplace_back(bits);
    auto array = std::make_shared<HostArray>(reinterpret_cast<std::byte*>(elements.data()),
                                             DType::kFloat32, Shape{std::ssize(bits)});
    const TensorId tensor = state_.add_tensor({array}, {.parameter = true});
    state_.graph.link(kRoot, key, state_.graph.add_tensor_vertex(tensor));
    return elements;
  }

  std::function<LiveState()> saving() const {
    return [this] { return state_; };
  }
  std::function<const LiveState&()> restoring() const {
    return [this]() -> const LiveState& { return state_; };
  }

  void save(const std::string& path, const SaveOptions& options = {}) const {
    save_now({path, saving(), options});
  }
  Status restore(const std::string& path, const RestoreOptions& options = {}) const {
    return restore_state(opener_for(path), restoring(), {.options = options}).status;
  }

  bool operator==(const HostState& other) const { return memory_ == other.memory_; }

 private:
  LiveState state_;
  std::list<Elements> memory_;
};

// Two small tensors that tell one save from another.
inline std::unique_ptr<HostState> numbered_state(int32_t number) {
  auto state = std::make_unique<HostState>();
  state->add("a", Shape{3, 2}, number);
  state->add("b", Shape{5}, number);
  return state;
}

constexpr int32_t kNothing = -1;

// The number of the whole checkpoint that is there.
inline int32_t number_at(const std::string& path) {
  HostState state;
  const Elements& a = state.add("a", Shape{3, 2}, 0);
  state.add("b", Shape{5}, 0);
  try {
    verify_checkpoint(opener_for(path), {});
  } catch (const NotFoundError&) {
    return kNothing;
  }
  state.restore(path);
  EXPECT_TRUE(state == *numbered_state(a[0]));
  return a[0];
}

// Ranks as threads, over a store in memory.
class ThreadRanks {
 public:
  explicit ThreadRanks(int size) : size_(size) {}

  void run(const std::function<void(int, const std::shared_ptr<Group>&)>& work) {
    std::vector<std::jthread> threads;
    for (int rank = 0; rank < size_; ++rank) {
      threads.emplace_back(
          [&, rank] { EXPECT_NO_THROW(work(rank, std::make_shared<Member>(*this, rank))); });
    }
  }

  bool has_key_ending(const std::string& ending) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(store, [&](auto& entry) { return entry.first.ends_with(ending); });
  }

  std::map<std::string, std::string> store;

 private:
  class Member final : public Group {
   public:
    Member(ThreadRanks& all, int rank) : all_(all), rank_(rank) {}

    int rank() const override { return rank_; }
    int size() const override { return all_.size_; }
    bool contains(const std::string& key) override { return get(key).has_value(); }

    void set(const std::string& key, const std::string& value) override {
      const std::scoped_lock lock(all_.mutex_);
      all_.store[key] = value;
    }
    std::optional<std::string> get(const std::string& key) override {
      const std::scoped_lock lock(all_.mutex_);
      return all_.store.contains(key) ? std::optional(all_.store[key]) : std::nullopt;
    }
    void erase(const std::string& key) override {
      const std::scoped_lock lock(all_.mutex_);
      all_.store.erase(key);
    }

   private:
    ThreadRanks& all_;
    int rank_;
  };

  int size_;
  std::mutex mutex_;
};

}  // namespace torchcairn::test
