// Counts the requests that ranks make of a real TCPStore. Each rank is a thread with a connection
// of its own, and saves its shards of 16 small tensors.
//
//   bench_coordination DIRECTORY
#include <ATen/ops/zeros.h>
#include <sys/resource.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torchcairn/torchcairn.h>

#include <barrier>
#include <iostream>
#include <thread>

#include "base/stopwatch.h"

namespace {

using Bytes = std::vector<uint8_t>;
using Keys = std::vector<std::string>;

// A look is a request that finds nothing yet. How many there are depends on how long a rank waits.
struct Tally {
  std::atomic<int> requests = 0;
  std::atomic<int> looks = 0;
};

class CountingStore final : public c10d::PrefixStore {
 public:
  CountingStore(c10::intrusive_ptr<c10d::Store> store, Tally& tally)
      : PrefixStore("bench", std::move(store)), tally_(tally) {}

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::intrusive_ptr<c10d::Store>::reclaim_copy(this);
  }
  void set(const std::string& key, const Bytes& value) override {
    ++tally_.requests;
    PrefixStore::set(key, value);
  }
  void multiSet(const Keys& keys, const std::vector<Bytes>& values) override {
    ++tally_.requests;
    PrefixStore::multiSet(keys, values);
  }
  std::vector<Bytes> multiGet(const Keys& keys) override {
    ++tally_.requests;
    return PrefixStore::multiGet(keys);
  }
  bool deleteKey(const std::string& key) override {
    ++tally_.requests;
    return PrefixStore::deleteKey(key);
  }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& wanted) override {
    Bytes found = PrefixStore::compareSet(key, expected, wanted);
    ++(found == expected ? tally_.looks : tally_.requests);
    return found;
  }
  bool check(const Keys& keys) override {
    const bool are_there = PrefixStore::check(keys);
    // Rank 0 waits for messages to come, and then for each to go.
    const bool waits =
        keys[0].find("/part") == std::string::npos && are_there == (keys.size() == 1);
    ++(waits ? tally_.looks : tally_.requests);
    return are_there;
  }

 private:
  Tally& tally_;
};

void measure(const std::string& directory, int ranks) {
  constexpr int kChecks = 10;
  const c10d::TCPStore server("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false});
  const auto layout = torchcairn::Layout::parse("[Shard(0)] on dp=" + std::to_string(ranks));
  std::vector<Tally> tallies(ranks);
  std::barrier all(ranks);
  const auto run_rank = [&](int rank) {
    const auto connection = c10::make_intrusive<c10d::TCPStore>(
        "127.0.0.1", c10d::TCPStoreOptions{.port = server.getPort(), .waitWorkers = false});
    const auto group = torchcairn::store_group(
        c10::make_intrusive<CountingStore>(connection, tallies[rank]), rank, ranks);
    std::vector<torchcairn::State> shards;
    while (shards.size() < 16)
      shards.push_back(torchcairn::sharded(at::zeros({1, 8}), {{ranks, 8}, layout, rank}));
    torchcairn::Manager manager(
        directory + "/" + std::to_string(ranks), torchcairn::State::list(shards),
        {.every_seconds = 1e6, .background = false, .save = {.group = group}});
    int64_t step = 0;
    const auto count = [&](const char* title, int calls, bool force) {
      all.arrive_and_wait();
      tallies[rank].requests = tallies[rank].looks = 0;
      const torchcairn::Stopwatch stopwatch;
      for (int i = 0; i < calls; ++i) manager.save(++step, {}, {.force = force});
      all.arrive_and_wait();
      if (rank != 0) return;
      std::cout << "  " << title << ": " << stopwatch.seconds() / calls << " s";
      for (const int shown : {0, ranks - 1}) {
        std::cout << ", rank " << shown << " makes " << tallies[shown].requests / calls
                  << " requests and " << tallies[shown].looks / calls << " looks";
      }
      std::cout << '\n';
    };
    count("first save", 1, true);
    count("second save", 1, true);
    count("not due", kChecks, false);
  };
  std::cout << '\n' << ranks << " ranks\n";
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
}

}  // namespace

int main(int argc, char** argv) {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    for (const int ranks : {8, 1024}) measure(arguments.at(0), ranks);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
