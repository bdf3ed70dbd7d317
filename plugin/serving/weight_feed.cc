#include "serving/weight_feed.h"

#include "base/dtype.h"
#include "base/text.h"
#include "interop/open.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

// Stands between the published names and the step, so that reads go to or come from a host copy.
class ThroughCopy final : public Source {
 public:
  ThroughCopy(Source& source, HostCopy& copy, bool fetches)
      : source_(source), copy_(copy), fetches_(fetches) {}

  std::string path() const override { return source_.path(); }
  const Summary& summary() const override { return source_.summary(); }
  const Graph& graph() override { return source_.graph(); }
  Reading prepare(std::span<const ReadRequest> requests, const IoOptions& options) override {
    return [this, requests, options] {
      fetches_ ? copy_.fetch(source_, requests, options) : copy_.fill(requests, options);
    };
  }

 private:
  Source& source_;
  HostCopy& copy_;
  bool fetches_;
};

// Eight bits or fewer are codes, which mean nothing without their scales.
bool can_stand_for(DType given, DType expected) {
  const auto is_castable = [](DType dtype) {
    return is_floating(dtype) && element_size(dtype) > 1;
  };
  return given == expected || (is_castable(given) && is_castable(expected));
}

void check_weights_fit(const std::vector<Weight>& given, const std::vector<Weight>& expected) {
  std::map<std::string_view, const Weight*> unmatched;
  for (const Weight& weight : given) unmatched[weight.name] = &weight;
  const auto text = [](const Weight& it) {
    return formatted("{}{}", dtype_name(it.dtype), shape_text(it.shape));
  };
  std::vector<std::string> faults;
  for (const Weight& weight : expected) {
    const auto found = unmatched.extract(weight.name);
    if (!found) {
      faults.push_back("it lacks " + key_text(weight.name));
    } else if (const Weight& other = *found.mapped();
               other.shape != weight.shape || !can_stand_for(other.dtype, weight.dtype)) {
      faults.push_back(
          formatted("{} is {}, not {}", key_text(weight.name), text(other), text(weight)));
    }
  }
  for (const auto& [name, weight] : unmatched) {
    if (!weight->is_twin) faults.push_back("the server has no use for " + key_text(name));
  }
  if (faults.empty()) return;
  throw MismatchError(
      formatted("its weights are not like those that the server started with: {}. Start a server "
                "from this step instead",
                join_first(faults, 5)));
}

}  // namespace

struct WeightFeed::Opened {
  Opened(std::shared_ptr<Source> opened, const ConvertRequest& request)
      : source(std::move(opened)), part(*source, request, /*is_for_library=*/true) {
    std::set<TensorId> seen;
    for (const KeyEntry& entry : walk_keys(part.graph)) {
      const TensorId tensor = part.graph.vertices[entry.vertex].tensor;
      if (tensor == kNoId || !tensors.emplace(entry.key, tensor).second) continue;
      const TensorSpec& spec = part.graph.tensors[tensor];
      weights.push_back({entry.key, spec.dtype, spec.shape, !seen.insert(tensor).second});
    }
  }

  void read(Source& from, std::span<const WeightBox> boxes, const IoOptions& options) const {
    std::vector<ReadRequest> requests;
    for (const auto& [name, box, array] : boxes) {
      const auto found = tensors.find(name);
      if (found == tensors.end() || !lies_within(box, part.graph.tensors[found->second].shape) ||
          (array && array->shape() != box.shape)) {
        throw InvalidArgumentError(
            formatted("{} has no {} of {}", quote(source->path()), box_text(box), key_text(name)));
      }
      if (volume(box.shape) > 0)
        requests.push_back({found->second, name, array.get(), {{box, Shape(box.shape.size())}}});
    }
    part.assembler.value().prepare(from, requests, options)();
  }

  std::shared_ptr<Source> source;
  ChosenPart part;
  std::vector<Weight> weights;
  std::map<std::string, TensorId> tensors;
};

WeightFeed::~WeightFeed() {
  if (!polling_) return;
  polling_->cancel();
  while (!polling_->wait_for(1)) {
  }
}

void WeightFeed::close() {
  if (const std::shared_ptr<Task> polling = std::exchange(polling_, nullptr)) {
    polling->cancel();
    polling->join();
  }
  const std::scoped_lock lock(turn_);
  if (choice_) std::exchange(choice_, nullptr)->close();
  opened_.reset();
  copy_ = {};
}

void WeightFeed::expect(Appetite appetite) {
  const std::scoped_lock lock(turn_);
  appetite_ = std::move(appetite);
  if (choice_) choice_->forget_read();
}

// The host copy stays, since another path may lead to the same chain of deltas.
void WeightFeed::begin(const Address& address, Trigger trigger) {
  if (is_taken_) throw InvalidArgumentError("the server is in the middle of an update");
  is_prepared_ = false;
  const std::optional<int64_t> number = parse_int(address.step);
  FollowOptions options = options_;
  options.step = number ? "latest" : address.step;
  if (!choice_ || path_ != address.path || wants_best_ != (options.step == "best")) {
    auto other = std::make_unique<StepChoice>(address.path, options, /*takes_foreign=*/true);
    if (choice_) choice_->close();
    choice_ = std::move(other);
    path_ = address.path;
    wants_best_ = options.step == "best";
  }
  choice_->forget_served();
  choice_->begin(trigger, number);
}

void WeightFeed::read_candidates() {
  choice_->look();
  while (const Candidate* candidate = choice_->next()) {
    std::exception_ptr failure;
    try {
      read(*candidate);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    choice_->finish(failure);
  }
}

void WeightFeed::read(const Candidate& candidate) {
  opened_.reset();
  std::shared_ptr<Source> source;
  if (candidate.entry.is_file || candidate.entry.standing == Standing::kForeign) {
    source = open_source(candidate.location.path());
  } else {
    source = std::make_shared<NativeSource>(candidate.location);
    choice_->note_opened(source->summary());
  }
  // A run may have had NaN from its start, which is no divergence there.
  if (const NonFinite found = source->summary().non_finite.value_or(NonFinite()); found.has_nan)
    throw DivergenceError(key_text(found.key) + " holds NaN or infinity");
  ConvertRequest request{.keys = {.exclude = options_.exclude}, .for_inference = true};
  if (options_.select) request.keys.select = {*options_.select};
  const auto opened = std::make_shared<Opened>(source, request);
  if (!appetite_.weights.empty()) check_weights_fit(opened->weights, appetite_.weights);
  std::vector<WeightBox> everything;
  for (const Weight& weight : appetite_.weights.empty() ? opened->weights : appetite_.weights) {
    if (!appetite_.boxes) everything.push_back({weight.name, whole(weight.shape)});
  }
  ThroughCopy fetching(*source, copy_, /*fetches=*/true);
  opened->read(options_.poll_seconds ? fetching : *source,
               appetite_.boxes ? *appetite_.boxes : everything, options_.io);
  copy_.check_range(appetite_.dtype);
  opened_ = opened;
}

void WeightFeed::follow(const std::string& path) {
  const std::scoped_lock lock(turn_);
  begin({path}, Trigger::kAsked);
  start_polling();
}

void WeightFeed::prepare(const Address& address) {
  const std::scoped_lock lock(turn_);
  begin(address, Trigger::kAsked);
  start_polling();
  read_candidates();
  choice_->hold();
  is_prepared_ = true;
}

std::optional<int64_t> WeightFeed::take_any(const Address& address) {
  const std::scoped_lock lock(turn_);
  return agree_on(address, /*is_prepared=*/false);
}

std::optional<int64_t> WeightFeed::take(const Address& address, bool is_prepared) {
  const std::scoped_lock lock(turn_);
  const std::optional<int64_t> number = agree_on(address, is_prepared);
  if (parse_int(address.step)) return number;
  const std::optional<CheckpointError> error = choice_->last_error();
  is_taken_ = false;
  is_taken_ = choice_->all_want(!error);
  if (is_taken_) return number;
  if (error) throw_error(error->kind(), std::string(error->message()));
  throw GroupError(formatted("another rank has passed over the {} step", address.step));
}

std::optional<int64_t> WeightFeed::agree_on(const Address& address, bool is_prepared) {
  std::optional<int64_t> number;
  const auto take = [&](const Candidate& candidate) {
    is_taken_ = true;
    if (candidate.entry.is_numbered) number = candidate.entry.position.step;
  };
  if (is_prepared && choice_) {
    // If that has failed here, a poll may have read another step.
    if (!std::exchange(is_prepared_, false)) choice_->forget_read();
    if (choice_->switch_if_read(take)) return number;
  }
  begin(address, Trigger::kStart);
  start_polling();
  do {
    read_candidates();
  } while (choice_->agree(take) == Verdict::kAgain);
  if (!is_taken_) throw NotFoundError(choice_->run().quoted() + " has no step to serve");
  return number;
}

void WeightFeed::start_polling() {
  if (polling_ || !options_.poll_seconds) return;
  polling_ = Task::start([this, seconds = *options_.poll_seconds] {
    while (true) {
      sleep_unless_cancelled(seconds);
      const std::scoped_lock lock(turn_);
      if (is_taken_) continue;
      choice_->begin(Trigger::kPoll, {});
      read_candidates();
    }
  });
}

WeightFeed::Opened& WeightFeed::taken() {
  if (!is_taken_ || !opened_) throw InvalidArgumentError("no step has been taken");
  return *opened_;
}

std::vector<Weight> WeightFeed::weights() {
  const std::scoped_lock lock(turn_);
  return taken().weights;
}

void WeightFeed::fill(std::span<const WeightBox> boxes) {
  const std::scoped_lock lock(turn_);
  Source& source = *taken().source;
  ThroughCopy filling(source, copy_, /*fetches=*/false);
  taken().read(options_.poll_seconds ? filling : source, boxes, options_.io);
}

void WeightFeed::release() {
  const std::scoped_lock lock(turn_);
  is_taken_ = false;
  opened_.reset();
}

}  // namespace torchcairn
