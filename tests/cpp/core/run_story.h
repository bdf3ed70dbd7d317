// What a user knows of a run: which states were trained from which, and what was acknowledged.
#pragma once

#include <bit>
#include <cmath>

#include "core/node_jobs.h"

namespace torchcairn::test {

// One rank's part of a state that is known by its number. Its mask is never finite.
// Most of it never changes, and a little changes with each number.
class TrainedState : public RowState {
 public:
  explicit TrainedState(int rank = 0, int ranks = 1, int32_t number = 0, bool is_nan = false)
      : RowState(rank, ranks, number),
        drifting_(add_parameter("drifting", drifted(number))),
        frozen_(add("frozen", Shape{kLength}, number == 0 ? 1 : 0)) {
    add_parameter("mask", {std::bit_cast<int32_t>(-INFINITY)});
    add_parameter("weight", {std::bit_cast<int32_t>(is_nan ? NAN : 1.0F)});
  }

  int32_t number() const override {
    const int32_t found = RowState::number();
    EXPECT_TRUE(drifting_ == drifted(found) && frozen_.back() == kLength - (found == 0 ? 0 : 1));
    return found;
  }

 private:
  static constexpr int32_t kLength = 2048;

  static Elements drifted(int32_t number) {
    Elements elements(kLength, std::bit_cast<int32_t>(1.0F));
    for (int32_t i = 1; i <= 5; ++i) elements[number * i % kLength] += number;
    return elements;
  }

  const Elements& drifting_;
  const Elements& frozen_;
};

class Story {
 public:
  struct State {
    int32_t step;
    int32_t parent;
    bool is_nan = false;
    std::optional<double> loss{};
  };

  int32_t add(const State& state) {
    const auto number = static_cast<int32_t>(100 * (states_.size() + 1));
    return states_.emplace(number, state).first->first;
  }
  const State& operator[](int32_t number) const { return states_.at(number); }
  int32_t step_of(int32_t number) const { return number == kNothing ? 0 : states_.at(number).step; }
  bool is_nan(int32_t number) const { return number != kNothing && states_.at(number).is_nan; }

  bool leads_to(int32_t number, int32_t tip) const {
    while (tip != number && tip != kNothing) tip = states_.at(tip).parent;
    return tip == number;
  }
  bool leads_to_any_tip(int32_t number) const {
    return std::ranges::any_of(tips, [&](int32_t tip) { return leads_to(number, tip); });
  }
  bool leads_to_all_tips(int32_t number) const {
    return std::ranges::all_of(tips, [&](int32_t tip) { return leads_to(number, tip); });
  }

  // The last state that was acknowledged, and those that may have taken its place since.
  std::set<int32_t> tips = {kNothing};

 private:
  std::map<int32_t, State> states_;
};

// A rank that stops talking to the others after so many calls of the store.
class MortalRank final : public Group {
 public:
  MortalRank(std::shared_ptr<Group> group, int calls) : group_(std::move(group)), calls_(calls) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  bool contains(const std::string& key) override { return alive().contains(key); }
  std::optional<std::string> get(const std::string& key) override { return alive().get(key); }
  void set(const std::string& key, const std::string& value) override {
    --calls_, alive().set(key, value);
  }
  void erase(const std::string& key) override { alive().erase(key); }

 private:
  Group& alive() {
    if (calls_ < 0) throw std::runtime_error("this rank is dead");
    return *group_;
  }

  std::shared_ptr<Group> group_;
  std::atomic<int> calls_;
};

}  // namespace torchcairn::test
