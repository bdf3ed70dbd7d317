// Random lives of a run, against a model of what it must keep. TORCHCAIRN_SEQUENCES sets how many,
// and TORCHCAIRN_FIRST_SEED where they start.
#include <random>
#include <ranges>

#include "core/fragile_file_system.h"
#include "core/runs.h"

namespace torchcairn::test {
namespace {

constexpr int kWriters = 2;
constexpr int kActions = 16;

struct Model {
  struct Step {
    int32_t number;  // Of its state.
    std::optional<double> loss{};
    bool is_foreign = false;
    bool counts = true;
    std::array<bool, kWriters> known_to{};
  };

  void commit(int64_t step, const Step& what, std::optional<int64_t> parent) {
    for (auto& [other, old] : steps) old.counts = other == parent || (old.counts && other < parent);
    steps.insert_or_assign(step, what);
  }

  std::vector<int64_t> counting() const {
    std::vector<int64_t> found;
    for (const auto& [step, what] : steps) {
      if (what.counts) found.push_back(step);
    }
    return found;
  }

  std::optional<int64_t> newest() const {
    return counting().empty() ? std::nullopt : std::optional(counting().back());
  }

  std::set<int64_t> kept(const ManagerOptions& options) const {
    std::set<int64_t> kept;
    const bool keeps_all = !options.keep_last && !options.keep_period && !options.keep_best;
    for (const auto& [step, what] : steps) {
      if (keeps_all || (options.keep_period && step % *options.keep_period == 0)) kept.insert(step);
    }
    std::vector<int64_t> order = counting();
    const int64_t last = std::max<int64_t>(options.keep_last.value_or(1), 1);
    for (const int64_t step : order | std::views::reverse | std::views::take(last))
      kept.insert(step);
    std::ranges::sort(order, {}, [&](int64_t step) {
      const std::optional<double> loss = steps.at(step).loss;
      const double sign = options.mode == MetricMode::kMax ? -1 : 1;
      return std::tuple(!loss, sign * loss.value_or(0), loss ? step : -step);
    });
    for (const int64_t step : order | std::views::take(options.keep_best.value_or(0)))
      kept.insert(step);
    return kept;
  }

  std::map<int64_t, Step> steps;
};

struct Tally {
  int saves = 0;
  int conflicts = 0;
  int failures = 0;
  int kills = 0;
  int rollbacks = 0;
  int pruned = 0;
};

class Sequence {
 public:
  Sequence(uint32_t seed, Tally& tally) : random_(seed), tally_(tally) {}

  void run() {
    for (int i = 0; i < kActions && !::testing::Test::HasFailure(); ++i) {
      const int id = below(4) == 0 ? 1 : 0;
      const int action = below(20);
      if (!writers_[id].run || action < 1) {
        reopen(id);
      } else if (action < 13) {
        save(id);
      } else if (action < 18) {
        restore(id, action < 16);
      } else {
        add_foreign_step();
      }
      disk_->sync_all();
      check_resume();
    }
    for (const auto& [step, what] : model_.steps) EXPECT_EQ(number_at(path_of(step)), what.number);
    EXPECT_FALSE(::testing::Test::HasFailure()) << story_;
  }

 private:
  struct Writer {
    std::unique_ptr<torchcairn::ManagerCore> run;
    ManagerOptions options;
    std::optional<int64_t> parent;
    int64_t progress = 0;
  };
  enum class End : uint8_t { kClean, kDisturbed, kFailed, kConflict };

  int below(int limit) { return static_cast<int>(random_() % limit); }
  std::optional<int64_t> maybe(int least, int most) {
    return below(2) == 0 ? std::nullopt : std::optional<int64_t>(least + below(most - least + 1));
  }
  static std::string path_of(int64_t step) { return formatted("model://disk/run/{}", step); }
  static bool is_there(int64_t step) {
    return Location::resolve(path_of(step) + "/manifest.pb").stat().has_value();
  }

  // One operation may fail, or all on manifests from then on, or the machine may lose its power.
  End disturb(const std::function<void()>& work) {
    const int kind = below(10);
    const int moment = below(70);
    const auto luck = static_cast<FragileFileSystem::Luck>(below(3));
    std::shared_ptr<FragileFileSystem> after_kill;
    int operations = 0;
    disk_->before = [&](std::string_view operation, const std::string& path) {
      const bool is_due = operations++ >= moment;
      const bool is_now = operations == moment + 1;
      const bool on_manifest = is_due && path.ends_with("manifest.pb");
      if (kind == 0 && is_now) after_kill = disk_->after_power_loss(luck);
      if ((kind == 1 && is_now) || (kind == 2 && on_manifest)) throw StorageError("I/O error");
      if (kind == 3 && on_manifest && operation == "read") throw NotFoundError("stale handle");
    };
    End end = End::kClean;
    try {
      work();
    } catch (const ConflictError&) {
      end = End::kConflict;
    } catch (const StorageError&) {
      end = End::kFailed;
    }
    disk_->before = [](auto, auto&) {};
    const bool was_disturbed = kind < 4 && operations > moment;
    story_ += was_disturbed ? formatted(" (disturbance {} at {})", kind, moment) : "";
    EXPECT_TRUE(was_disturbed || end != End::kFailed);
    tally_.failures += end == End::kFailed ? 1 : 0;
    if (!after_kill) return end == End::kClean && was_disturbed ? End::kDisturbed : end;

    ++tally_.kills;
    writers_ = {};
    disk_.reset();
    disk_ = FragileFileSystem::mount("model", after_kill);
    return End::kFailed;
  }

  // Whatever has gone must have been free to go.
  void check_deletions(const std::function<bool(int64_t)>& may_go) {
    std::vector<int64_t> gone;
    for (const auto& [step, what] : model_.steps) {
      if (is_there(step)) continue;
      EXPECT_TRUE(may_go(step)) << "step " << step << " is lost";
      gone.push_back(step);
    }
    for (const int64_t step : gone) tally_.pruned += model_.steps.erase(step);
  }

  void look_at_run(int id, std::optional<int64_t> parent) {
    for (auto& [step, what] : model_.steps) what.known_to[id] = true;
    writers_[id].parent = parent;
    writers_[id].progress = parent.value_or(-1);
  }

  void reopen(int id) {
    story_ += formatted("\nwriter {} opens", id);
    writers_[id] = {.run = nullptr,
                    .options = {.keep_last = maybe(0, 3),
                                .keep_period = below(2) == 0 ? maybe(2, 5) : std::nullopt,
                                .keep_best = maybe(1, 2),
                                .metric = "loss",
                                .mode = below(2) == 0 ? MetricMode::kMin : MetricMode::kMax,
                                .background = below(4) == 0},
                    .parent = std::nullopt};
    Writer& writer = writers_[id];
    disturb([&] { writer.run = std::make_unique<torchcairn::ManagerCore>(kRun, writer.options); });
    look_at_run(id, model_.newest());
    check_deletions([](int64_t) { return false; });
  }

  void save(int id) {
    Writer& writer = writers_[id];
    const ManagerOptions options = writer.options;
    const std::optional<int64_t> parent = writer.parent;
    const auto step = static_cast<int32_t>(writer.progress += 1 + below(3));
    Model::Step what{++last_number_,
                     below(5) == 0 ? std::nullopt : std::optional<double>(below(6))};
    what.known_to[id] = true;
    const bool has_rival = std::ranges::any_of(
        model_.steps, [&](const auto& other) { return !other.second.known_to[id]; });
    story_ += formatted("\nwriter {} saves {}", id, step);

    const End end = disturb([&] {
      save_step(*writer.run, step, what.loss ? Metrics{{"loss", *what.loss}} : Metrics(),
                what.number);
      writer.run->wait();
    });
    const bool has_committed = is_there(step) && number_at(path_of(step)) == what.number;
    EXPECT_TRUE(end == End::kFailed || (end == End::kConflict) == has_rival);
    EXPECT_TRUE(has_rival ? !has_committed : has_committed || end == End::kFailed);
    if (has_committed) {
      model_.commit(step, what, parent);
      writer.parent = step;
    }
    const std::set<int64_t> kept = model_.kept(options);
    check_deletions([&](int64_t other) { return has_committed && !kept.contains(other); });
    if (end == End::kClean) {
      EXPECT_EQ(model_.steps.size(), kept.size()) << "the rest is pruned";
    }
    tally_.saves += has_committed ? 1 : 0;
    tally_.conflicts += end == End::kConflict ? 1 : 0;
  }

  void restore(int id, bool is_latest) {
    std::optional<int64_t> chosen;
    if (!is_latest && !model_.steps.empty())
      chosen = std::next(model_.steps.begin(), below(std::ssize(model_.steps)))->first;
    const std::optional<int64_t> step = chosen ? chosen : model_.newest();
    const std::set<int64_t> kept = model_.kept(writers_[id].options);
    story_ += formatted("\nwriter {} restores {}", id, step.value_or(-1));

    const End end = disturb([&] {
      const int32_t number = restore_number(*writers_[id].run, chosen);
      EXPECT_EQ(number, step ? model_.steps.at(*step).number : kNothing);
      writers_[id].run->wait();
    });
    EXPECT_NE(end, End::kConflict);
    if (end != End::kFailed && step) look_at_run(id, step);
    tally_.rollbacks += end != End::kFailed && step != model_.newest() ? 1 : 0;
    check_deletions([&](int64_t other) {
      const Model::Step& what = model_.steps.at(other);
      return step == model_.newest() && !kept.contains(other) && !what.is_foreign &&
             !model_.steps.at(*step).is_foreign && (other < step || !what.counts);
    });
  }

  // By save(), or as a copy from another run.
  void add_foreign_step() {
    const int32_t step = below(static_cast<int>(model_.newest().value_or(0)) + 8);
    if (!Location::resolve(path_of(step)).list().empty()) return;
    story_ += formatted("\nstep {} appears", step);
    const int32_t number = ++last_number_;
    if (below(2) == 0) {
      numbered_state(number)->save(path_of(step));
    } else {
      torchcairn::ManagerCore other(formatted("model://disk/other{}", number),
                                    {.background = false});
      for (int32_t earlier = step - std::min(step, below(4)); earlier <= step; ++earlier)
        save_step(other, earlier, {}, number);
      copy_checkpoint(other.path(step), path_of(step));
      remove_tree(*other.directory());
    }
    model_.steps.emplace(step, Model::Step{.number = number, .is_foreign = true});
  }

  void check_resume() {
    torchcairn::ManagerCore reader(kRun, {.read_only = true});
    EXPECT_EQ(reader.history().steps(), model_.counting());
    const std::optional<int64_t> newest = model_.newest();
    EXPECT_EQ(restore_number(reader), newest ? model_.steps.at(*newest).number : kNothing);
  }

  static constexpr const char* kRun = "model://disk/run";

  std::mt19937 random_;
  Tally& tally_;
  std::shared_ptr<FragileFileSystem> disk_ = FragileFileSystem::mount("model");
  std::array<Writer, kWriters> writers_;
  Model model_;
  int32_t last_number_ = 0;
  std::string story_;
};

TEST(RunModel, TheNewestStepAndAllThatRetentionKeepsAreThereAndRestore) {
  set_log_callback([](auto, auto&) {});
  const int64_t first = setting("TORCHCAIRN_FIRST_SEED", 0);
  const int64_t count = setting("TORCHCAIRN_SEQUENCES", 500);
  Tally tally;
  for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE(formatted("seed {}", seed));
    Sequence(seed, tally).run();
  }
  set_log_callback(nullptr);
  std::cout << formatted(
      "{} sequences: {} commits, {} conflicts, {} failures, {} kills, {} rollbacks, {} steps "
      "pruned\n",
      count, tally.saves, tally.conflicts, tally.failures, tally.kills, tally.rollbacks,
      tally.pruned);
  EXPECT_GE(std::min({tally.saves, tally.conflicts, tally.failures, tally.kills, tally.rollbacks,
                      tally.pruned}),
            count / 10);
}

}  // namespace
}  // namespace torchcairn::test
