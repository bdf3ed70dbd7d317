// Feeds a run's weights to a server that has one copy of its model, and a layout of its own.
#pragma once

#include "base/parallel.h"
#include "interop/convert/chosen_part.h"
#include "serving/host_copy.h"
#include "serving/step_choice.h"

namespace torchcairn {

// A tensor of a step, under the name that its library publishes.
struct Weight {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;
  bool is_twin = false;  // An earlier name has the same tensor.
};

struct WeightBox {
  std::string name;
  Box box;
  std::shared_ptr<Array> array{};  // Of the box's shape, if it is to be filled.
};

// What a rank of the server takes.
struct Appetite {
  // A step must have these, and no others but twins. If there are none, any will do.
  std::vector<Weight> weights{};
  std::optional<std::vector<WeightBox>> boxes{};  // Without them, all of every tensor.
  DType dtype = DType::kFloat64;  // In which it computes. No weight may overflow that.
};

// With `poll_seconds` it keeps this rank's boxes in host memory, and brings them to each new step
// in the background. Without, take() fills their arrays straight from the files. Thread-safe.
class WeightFeed {
 public:
  explicit WeightFeed(FollowOptions options) : options_(std::move(options)) {}
  ~WeightFeed();
  WeightFeed(const WeightFeed&) = delete;
  WeightFeed& operator=(const WeightFeed&) = delete;

  void expect(Appetite appetite);
  // Polls that run from now on.
  void follow(const std::string& path);
  // Reads and verifies this rank's boxes, and keeps them for take(). Throws why it cannot.
  void prepare(const Address& address);
  // Both are collective. On return all ranks have the same step, or all throw. That step stays
  // until release(). They return its number, if it has one. If the latest or best step cannot be
  // served, it takes the next.
  std::optional<int64_t> take_any(const Address& address);
  // With `is_prepared` it does not look at the run again.
  std::optional<int64_t> take(const Address& address, bool is_prepared);
  // Of the step that has been taken.
  std::vector<Weight> weights();
  void fill(std::span<const WeightBox> boxes);
  void release();
  // Ends the polling, and frees the memory.
  void close();

 private:
  struct Opened;

  void begin(const Address& address, Trigger trigger);
  std::optional<int64_t> agree_on(const Address& address, bool is_prepared);
  void read_candidates();
  void read(const Candidate& candidate);
  void start_polling();
  Opened& taken();

  FollowOptions options_;
  CallLock turn_{"the feed of weights"};  // For all below.
  Appetite appetite_;
  std::string path_;
  bool wants_best_ = false;
  std::unique_ptr<StepChoice> choice_;
  HostCopy copy_;
  std::shared_ptr<Opened> opened_;
  bool is_prepared_ = false;
  bool is_taken_ = false;
  std::shared_ptr<Task> polling_;
};

}  // namespace torchcairn
