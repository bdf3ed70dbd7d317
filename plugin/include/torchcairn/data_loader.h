// A DataLoader that a State can hold, and that resumes inside an epoch.
//
//   const auto loader = torchcairn::make_data_loader(dataset, options);
//   const torchcairn::State state = {{"model", model}, {"loader", loader}};
//
// It includes LibTorch's, so torchcairn.h leaves it out.
#pragma once

#include <torch/data/dataloader.h>
#include <torch/data/samplers/distributed.h>

#include "torchcairn/traits.h"

namespace torchcairn {
namespace detail {

template <typename Sampler>
struct LoaderPosition {
  Sampler sampler;
  // Workers draw ahead. These are the batches that were drawn, and not yet given out.
  std::deque<std::vector<size_t>> ahead{};
  size_t batch_size = 0;  // Of those.
  size_t requested = 0;   // How many of those the loader has asked for since it began.
  bool is_in_epoch = false;
  bool is_restored = false;  // Since the loader began.

  void regroup(size_t size) {
    if (std::exchange(batch_size, size) == size || ahead.empty()) return;
    for (const auto drawn = std::exchange(ahead, {{}});
         const size_t index : std::views::join(drawn))
      (ahead.back().size() < size ? ahead.back() : ahead.emplace_back()).push_back(index);
    std::vector<size_t>& last = ahead.back();
    if (const auto rest = last.size() < size ? sampler.next(size - last.size()) : std::nullopt)
      last.insert(last.end(), rest->begin(), rest->end());
  }
};

// Which samples are a loader's to read.
template <typename Sampler>
std::string share_text(std::optional<size_t> size, const Sampler& sampler) {
  std::string all = size ? std::to_string(*size) + " samples" : "all samples";
  if constexpr (std::derived_from<Sampler, torch::data::samplers::DistributedSampler<>>) {
    struct Inside : torch::data::samplers::DistributedSampler<> {
      static std::string share(const DistributedSampler& it) {
        return std::to_string(it.*&Inside::rank_) + " of " +
               std::to_string(it.*&Inside::num_replicas_);
      }
    };
    return all + " on rank " + Inside::share(sampler);
  } else {
    return all;
  }
}

// What LibTorch's loader takes for its sampler.
template <typename Sampler>
struct PositionedSampler {
  using BatchRequestType = std::vector<size_t>;

  void reset() {
    position->requested = 0;
    position->is_restored = false;
    if (std::exchange(position->is_in_epoch, true)) return;
    position->ahead.clear();
    position->sampler.reset(std::nullopt);
  }

  std::optional<BatchRequestType> next(size_t batch_size) {
    position->regroup(batch_size);
    if (position->requested == position->ahead.size()) {
      std::optional<BatchRequestType> batch = position->sampler.next(batch_size);
      if (!batch) return std::nullopt;
      position->ahead.push_back(std::move(*batch));
    }
    return position->ahead[position->requested++];
  }

  std::shared_ptr<LoaderPosition<Sampler>> position;
};

}  // namespace detail

// As LibTorch's, except that each loop goes on where the last one has stopped, in this process or
// in the one that saved. A batch counts as done once the loop has it.
template <typename Dataset, typename Sampler>
class DataLoader : torch::data::StatelessDataLoader<Dataset, detail::PositionedSampler<Sampler>> {
  using Base = torch::data::StatelessDataLoader<Dataset, detail::PositionedSampler<Sampler>>;
  using Position = detail::LoaderPosition<Sampler>;
  using Batch = Dataset::BatchType;

 public:
  // NOLINTNEXTLINE(performance-unnecessary-value-param): some samplers can be moved.
  DataLoader(Dataset dataset, Sampler sampler, const torch::data::DataLoaderOptions& options)
      : DataLoader(dataset.size(), std::move(dataset),
                   std::make_shared<Position>(Position{std::move(sampler)}), options) {}

  torch::data::Iterator<Batch> begin() {
    start();
    return torch::data::Iterator<Batch>(
        std::make_unique<torch::data::detail::ValidIterator<Batch>>([this] { return take(); }));
  }
  using Base::end;
  using Base::join;
  using Base::options;

  // Gives up the rest of the epoch, so that the next loop starts a new one.
  void end_epoch() { position_->is_in_epoch = false; }
  Sampler& sampler() { return position_->sampler; }

 private:
  friend StateTraits<DataLoader>;

  DataLoader(std::optional<size_t> size, Dataset&& dataset, std::shared_ptr<Position> position,
             const torch::data::DataLoaderOptions& options)
      : Base(std::move(dataset), {position}, options), size_(size), position_(std::move(position)) {
    if (options.workers() > 1 && !options.enforce_ordering()) {
      throw InvalidArgumentError(
          "a loader whose workers overtake each other cannot resume. Leave enforce_ordering on");
    }
  }

  void start() {
    this->shuttle_.drain();
    Base::begin();
  }

  std::optional<Batch> take() {
    if (position_->is_restored) start();
    std::optional<Batch> batch;
    try {
      batch = this->next();
    } catch (const torch::data::WorkerException&) {
      count_one();
      throw;
    } catch (...) {
      if (options().workers == 0) count_one();  // With workers it is a timeout.
      throw;
    }
    batch ? count_one() : end_epoch();
    return batch;
  }

  void count_one() {
    if (position_->requested == 0) return;
    position_->ahead.pop_front();
    --position_->requested;
  }

  std::optional<size_t> size_;
  std::shared_ptr<Position> position_;
};

template <typename Dataset, typename Sampler>
struct StateTraits<DataLoader<Dataset, Sampler>> {
  static State state(DataLoader<Dataset, Sampler>& loader) {
    auto& position = *loader.position_;
    const auto set_in_epoch = [&position](bool is_in_epoch) {
      position.is_in_epoch = is_in_epoch;
      position.is_restored = true;
    };
    return detail::whole(
        {{"share", detail::condition(detail::share_text(loader.size_, position.sampler),
                                     "Exclude the loader to start it anew")},
         {"sampler", &position.sampler},
         {"ahead", &position.ahead},
         {"batch_size", &position.batch_size},
         {"is_in_epoch", converted([&position] { return position.is_in_epoch; }, set_in_epoch)}});
  }
};

// These take what torch::data::make_data_loader() does, for a data set that is read by index.
template <typename Dataset, typename Sampler>
  requires(!Dataset::is_stateful)
// NOLINTNEXTLINE(performance-unnecessary-value-param): some samplers can be moved.
auto make_data_loader(Dataset dataset, Sampler sampler,
                      const torch::data::DataLoaderOptions& options) {
  return std::make_unique<DataLoader<Dataset, Sampler>>(std::move(dataset), std::move(sampler),
                                                        options);
}

template <typename Sampler = torch::data::samplers::RandomSampler, typename Dataset>
  requires(!Dataset::is_stateful)
auto make_data_loader(Dataset dataset, const torch::data::DataLoaderOptions& options = {}) {
  const std::optional<size_t> size = dataset.size();
  if (!size) throw InvalidArgumentError("the data set has no size, so pass a sampler too");
  return torchcairn::make_data_loader(std::move(dataset), Sampler(*size), options);
}

}  // namespace torchcairn
