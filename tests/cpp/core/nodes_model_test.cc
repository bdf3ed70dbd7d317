// Random lives of a run on changing nodes, against a model of what it may resume from. The settings
// are those of run_model_test.cc.
#include <random>

#include "core/fragile_file_system.h"
#include "core/node_jobs.h"

namespace torchcairn::test {
namespace {

constexpr int kPool = 5;
constexpr int kLives = 8;
constexpr const char* kTieredRun = "tiers://disk/run";

// Every state that was ever saved has a number of its own, and continues another.
struct Ancestry {
  struct State {
    int32_t step;
    int32_t parent;
  };

  bool leads_to(int32_t number, int32_t tip) const {
    while (tip != number && tip != kNothing) tip = states.at(tip).parent;
    return tip == number;
  }
  int32_t step_of(int32_t number) const { return number == kNothing ? -1 : states.at(number).step; }

  std::map<int32_t, State> states;
  // The last save that returned, and those that a crash has cut short since.
  std::set<int32_t> tips = {kNothing};
};

struct NodeTally {
  int crashes = 0;
  int survived_losses = 0;
  int fallbacks = 0;
  int rollbacks = 0;
  int overwrites = 0;
};

class Lives {
 public:
  Lives(uint32_t seed, NodeTally& tally) : random_(seed), tally_(tally) {}

  void run() {
    for (int life = 0; life < kLives && !::testing::Test::HasFailure(); ++life) {
      live();
      if (below(2) == 0) spoil_node();
      disk_->sync_all();
    }
    EXPECT_FALSE(::testing::Test::HasFailure()) << story_;
  }

 private:
  struct Plan {
    std::vector<std::string> nodes;  // For each rank.
    ManagerOptions options;
    std::optional<int32_t> rollback{};
    std::vector<int32_t> strides{};
    bool closes = false;
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }
  static std::string node_path(int node) { return formatted("tiers://disk/node{}", node); }

  // The numbers of the main directory's steps from which every tip descends.
  std::vector<int32_t> persisted_ancestors() const {
    std::vector<int32_t> found;
    for (const int64_t step : History::scan(Location::resolve(kTieredRun)).steps()) {
      const RowState state(0, 1, 0);
      state.restore(formatted("{}/{}", kTieredRun, step));
      const auto is_after = [&](int32_t tip) { return ancestry_.leads_to(state.number(), tip); };
      if (std::ranges::all_of(ancestry_.tips, is_after)) found.push_back(state.number());
    }
    return found;
  }

  // As a rule the job keeps its nodes, but for one.
  Plan make_plan(const std::vector<int32_t>& persisted) {
    Plan plan{last_nodes_,
              {.keep_last = 1 + below(3),
               .overwrite = below(10) == 0,
               .background = false,
               .copies = below(6) == 0 ? 1 + 2 * below(2) : 2,
               .persist_every = 2 + below(6)}};
    if (plan.nodes.empty() || below(4) == 0) plan.nodes.assign(1 + below(4), "");
    if (below(2) == 0) plan.nodes[below(std::ssize(plan.nodes))] = "";
    if (plan.nodes.size() > 2 && below(4) == 0) plan.nodes.pop_back();
    for (std::string& node : plan.nodes) node = node.empty() ? node_path(below(kPool)) : node;
    std::ranges::shuffle(plan.nodes, random_);
    if (!persisted.empty() && !plan.options.overwrite && below(5) == 0)
      plan.rollback = persisted[below(std::ssize(persisted))];
    for (int i = below(5); i > 0; --i) plan.strides.push_back(1 + below(2));
    plan.closes = below(4) == 0;
    return plan;
  }

  void check_restored(const Plan& plan, int32_t number, const std::vector<int32_t>& persisted) {
    if (plan.options.overwrite) ancestry_.tips = {kNothing};
    if (plan.options.overwrite) safe_on_.clear();
    tally_.overwrites += plan.options.overwrite ? 1 : 0;
    tally_.rollbacks += plan.rollback ? 1 : 0;
    EXPECT_TRUE(std::ranges::any_of(ancestry_.tips,
                                    [&](int32_t tip) { return ancestry_.leads_to(number, tip); }))
        << number << " is of an abandoned branch";
    if (plan.rollback) {
      EXPECT_EQ(number, *plan.rollback);
    }
    if (plan.rollback || plan.options.overwrite) return;
    if (!persisted.empty()) {
      EXPECT_GE(ancestry_.step_of(number), ancestry_.step_of(persisted.back()));
    }
    const auto gone = std::ranges::count_if(safe_on_, [&](const std::string& node) {
      return spoilt_.contains(node) || std::ranges::count(plan.nodes, node) == 0;
    });
    const bool must_be_newest = gone < std::min<int64_t>(safe_copies_, std::ssize(safe_on_));
    if (must_be_newest) {
      EXPECT_TRUE(ancestry_.tips.contains(number)) << "steps were lost";
    }
    tally_.survived_losses += must_be_newest && gone > 0 ? 1 : 0;
    tally_.fallbacks += ancestry_.tips.contains(number) ? 0 : 1;
  }

  // The job runs to its end, but with a crash the disk goes back to how it was at that moment.
  void live() {
    const std::vector<int32_t> persisted = persisted_ancestors();
    const Plan plan = make_plan(persisted);
    const int32_t first_number = last_number_ + 100;
    last_number_ += 100 * static_cast<int32_t>(plan.strides.size());
    int countdown = below(2) == 0 ? below(1 + (250 * std::ssize(plan.strides))) : -1;
    const auto luck = static_cast<FragileFileSystem::Luck>(below(3));

    std::atomic<int> returned = -1;  // Saves, from when the restore has.
    int returned_at_crash = 0;
    std::shared_ptr<FragileFileSystem> after_crash;
    disk_->before = [&](auto, auto&) {
      if (returned < 0 || countdown-- != 0) return;
      returned_at_crash = returned;
      after_crash = disk_->after_power_loss(luck);
    };
    std::optional<int32_t> restored;
    run_job(kTieredRun, plan.nodes, plan.options, [&](NodeRank& it) {
      int32_t number = kNothing;
      try {
        number = it.restore(plan.rollback ? std::optional(ancestry_.step_of(*plan.rollback))
                                          : std::nullopt);
      } catch (const CorruptionError&) {
        return;
      }
      if (it.rank == 0) restored = number, returned = 0;
      int32_t step = ancestry_.step_of(number);
      for (size_t i = 0; i < plan.strides.size(); ++i) {
        it.save(step += plan.strides[i], first_number + (100 * static_cast<int32_t>(i)));
        if (it.rank == 0) ++returned;
      }
      plan.closes ? it.run.close() : it.run.wait();
    });
    disk_->before = [](auto, auto&) {};
    story_ += formatted("\n{} with {} copies{} restore {}{}, save {} from number {}{}{}",
                        join(plan.nodes, " "), *plan.options.copies,
                        plan.options.overwrite ? ", overwrite," : "", restored.value_or(-2),
                        plan.rollback ? " by choice" : "", plan.strides.size(), first_number,
                        plan.closes ? ", close" : "",
                        after_crash ? formatted(", crash after {}", returned_at_crash) : "");
    // Damage with nothing to fall back to is an error, and never a fresh start.
    if (!restored) {
      EXPECT_TRUE(persisted.empty() && !spoilt_.empty());
    }
    if (!restored) return;
    check_restored(plan, *restored, persisted);
    note_saves(plan, *restored, first_number, after_crash ? returned_at_crash : returned.load());
    last_nodes_ = plan.nodes;
    if (after_crash) {
      ++tally_.crashes;
      disk_.reset();
      disk_ = FragileFileSystem::mount("tiers", after_crash);
    } else if (!plan.strides.empty()) {
      for (const std::string& node : plan.nodes) EXPECT_EQ(steps_on(node).size(), 1);
      if (plan.closes) {
        EXPECT_EQ(persisted_ancestors().back(), last_number_);
      }
    }
  }

  void note_saves(const Plan& plan, int32_t parent, int32_t number, int returned) {
    for (int i = 0; i <= returned && i < std::ssize(plan.strides); ++i, number += 100) {
      ancestry_.states[number] = {ancestry_.step_of(parent) + plan.strides[i], parent};
      if (i < returned) ancestry_.tips.clear();
      ancestry_.tips.insert(parent = number);
      safe_on_.clear();
    }
    if (returned == 0) return;
    safe_on_ = {plan.nodes.begin(), plan.nodes.end()};
    safe_copies_ = *plan.options.copies;
    spoilt_.clear();
  }

  void spoil_node() {
    const std::string node = node_path(below(kPool));
    spoilt_.insert(node);
    const bool is_wiped = below(2) == 0;
    story_ += formatted("\n{} is {}", node, is_wiped ? "wiped" : "damaged");
    if (is_wiped) remove_tree(Location::resolve(node));
    for (const Location& step : steps_on(node)) {
      std::vector<FileInfo> files = step.list();
      for (const FileInfo& file : files) {
        if (below(2) == 0) flip_byte(step / file.name, random_());
      }
    }
  }

  std::mt19937 random_;
  NodeTally& tally_;
  std::shared_ptr<FragileFileSystem> disk_ = FragileFileSystem::mount("tiers");
  Ancestry ancestry_;
  int32_t last_number_ = 0;
  std::vector<std::string> last_nodes_;
  // Where the tips were saved, if that is known, and which nodes have been spoilt since.
  std::set<std::string> safe_on_;
  int64_t safe_copies_ = 0;
  std::set<std::string> spoilt_;
  std::string story_;
};

TEST(NodesModel, ARunResumesFromItsOwnLineAndLosesNoStepWhileEnoughNodesAreLeft) {
  set_log_callback([](auto, auto&) {});
  const int64_t first = setting("TORCHCAIRN_FIRST_SEED", 0);
  const int64_t count = setting("TORCHCAIRN_SEQUENCES", 20);
  NodeTally tally;
  for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE(formatted("seed {}", seed));
    Lives(seed, tally).run();
  }
  set_log_callback(nullptr);
  std::cout << formatted(
      "{} sequences: {} crashes, {} losses survived, {} fallbacks, {} rollbacks, {} overwrites\n",
      count, tally.crashes, tally.survived_losses, tally.fallbacks, tally.rollbacks,
      tally.overwrites);
  EXPECT_GE(std::min({tally.crashes, tally.survived_losses, tally.fallbacks, tally.rollbacks,
                      tally.overwrites}),
            count / 5);
}

}  // namespace
}  // namespace torchcairn::test
