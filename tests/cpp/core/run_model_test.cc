// Random lives of a run. After each, it checks what a user counts on, and none of the rules by
// which that is achieved. TORCHCAIRN_SEQUENCES sets how many, and TORCHCAIRN_FIRST_SEED where they
// start.
#include <latch>
#include <random>

#include "core/following.h"
#include "core/run_stores.h"
#include "core/run_story.h"
#include "format/manifest.h"
#include "format/removal.h"
#include "run/series.h"
#include "save/save_stages.h"

namespace torchcairn::test {
namespace {

constexpr int kLives = 4;

using Tally = std::map<std::string, int>;
using Job = std::function<void(ManagerCore&, int rank)>;

class Server {
 public:
  Server(const std::string& run, const std::string& step) : follower_(run, {.step = step}) {}

  // The number that it serves after a look, or kNothing.
  int32_t refresh() {
    size_t filled = 0;
    const auto fill = [&](size_t copy, RestoreRequest& request) {
      follower_.read(copies_.at(filled = copy).restoring(), request);
    };
    if (search(follower_, Trigger::kAsked, {}, fill)) served_ = copies_.at(filled).number();
    return served_;
  }

 private:
  FollowerCore follower_;
  std::array<TrainedState, 2> copies_{TrainedState(), TrainedState()};
  int32_t served_ = kNothing;
};

class Sequence {
 public:
  // Ranks are threads that poll, which takes a hundred times as long.
  Sequence(RunStore::Kind store, uint32_t seed, Tally& tally)
      : random_(seed),
        tally_(tally),
        ranks_(seed % 200 == 0 ? 2 + below(2) : 1),
        store_(store, seed) {
    disk_->can_copy = true;
    if (ranks_ > 1 ? seed % 600 != 0 : below(3) == 0) {
      for (int rank = 0; rank < ranks_; ++rank)
        nodes_.push_back(formatted("model://disk/node{}", rank));
    }
  }

  void run() {
    if (below(4) == 0) train_under_other_names();
    for (int life = 0; life < kLives && !::testing::Test::HasFailure(); ++life) {
      const std::set<int32_t> stored = sound_steps();
      acknowledged_.clear();
      saved_.clear();
      store_.begin_life();
      nodes_.empty() && ranks_ == 1 && below(10) == 0 ? race() : live(life);
      store_.end_life();
      disk_->sync_all();
      if (below(5) == 0) damage();
      check(stored);
    }
    if (!::testing::Test::HasFailure()) check_that_nothing_is_left_over();
    tally_["late request"] += store_.late_arrivals();
    EXPECT_FALSE(::testing::Test::HasFailure()) << log_;
  }

 private:
  enum class Fault : uint8_t { kNone, kPowerLoss, kFailedOperation, kDeadRank };
  struct Call {
    int32_t number;
    bool evaluates_afterwards;  // It then gives the loss in a second call.
    bool waits;
  };
  // What a process that only looks has found.
  struct Found {
    int32_t newest = kNothing;
    std::optional<int32_t> last_finite{};  // If the newest was refused for its NaN.
    std::optional<std::string> failure{};
  };

  int below(int limit) { return static_cast<int>(random_() % limit); }
  void note(const std::string& event, const std::string& details = "") {
    ++tally_[event];
    log_ += formatted("\n{} {}", event, details);
  }

  // Returns the first failure of any rank.
  std::optional<std::string> run_on_ranks(const ManagerOptions& options, const Job& job,
                                          int calls_of_victim = -1) {
    std::vector<std::optional<Failure>> failures(ranks_);
    const int victim = below(ranks_);
    const auto run_rank = [&](int rank, const std::shared_ptr<Group>& group) {
      ManagerOptions own = options;
      own.save.group = calls_of_victim >= 0 && rank == victim
                           ? std::make_shared<MortalRank>(group, calls_of_victim)
                           : group;
      own.save.timeout = calls_of_victim >= 0 ? 0.3 : 120;
      own.save.io.threads = 1;
      if (!nodes_.empty()) own.node_directory = nodes_[rank];
      if (nodes_.empty()) own.persist_every.reset();
      failures[rank] = Failure::of([&] {
        ManagerCore manager(run_, own);
        const std::optional<Failure> failure = Failure::of([&] { job(manager, rank); });
        Failure::of([&] { manager.wait(); });
        if (failure) failure->raise();
      });
    };
    ranks_ == 1 ? run_rank(0, nullptr) : ThreadRanks(ranks_).run(run_rank);
    const auto failed = std::ranges::find_if(failures, &std::optional<Failure>::has_value);
    return failed == failures.end() ? std::nullopt : std::optional((*failed)->message());
  }

  int32_t restore(ManagerCore& manager, int rank, std::optional<int64_t> step = {}) const {
    const TrainedState state(rank, ranks_);
    return manager.restore(step, state.restoring(), {}) ? state.number() : kNothing;
  }

  // By reading each directory, whatever the run makes of it.
  std::set<int32_t> sound_steps() const {
    std::set<int32_t> numbers;
    const Location run = Location::resolve(store_.uncached());
    for (const FileInfo& entry : run.list()) {
      const TrainedState state;
      const auto read = [&] { state.restore((run / entry.name).path(), {.io = {.threads = 1}}); };
      if (entry.is_directory && Position::of_directory(entry.name) && !Failure::of(read))
        numbers.insert(state.number());
    }
    return numbers;
  }

  void train_under_other_names() {
    const auto [prefix, suffix] = std::array<std::pair<const char*, const char*>, 3>{
        {{"checkpoint-", ""},
         {"000", ""},
         {"epoch=", ".ckpt"}}}.at(below(3));
    const Series series(Location::resolve(run_), Naming(prefix, suffix));
    for (int32_t step = 1, last = 1 + below(3); step <= last; ++step) {
      const int32_t number = story_.add({step, *story_.tips.begin()});
      const std::string name = formatted("{}{}{}", prefix, step, suffix);
      TrainedState(0, 1, number)
          .save(formatted("{}/{}", run_, name), {.metadata = Value::dict({{"step", step}})});
      series.prune(name, 2, {});
      story_.tips = {number};
    }
    disk_->sync_all();
    note("other names", prefix);
    found_ = look(/*read_only=*/true);
  }

  std::vector<Call> plan_calls(int32_t parent, bool may_diverge) {
    std::vector<Call> calls;
    bool had_loss = true;
    for (int left = 1 + below(4); left > 0; --left) {
      Story::State state{story_.step_of(parent) + 1 + below(2), parent,
                         story_.is_nan(parent) || (may_diverge && below(12) == 0)};
      const bool evaluates_afterwards = had_loss || below(2) == 0;
      had_loss = !state.is_nan && below(2) == 0;
      if (had_loss) state.loss = below(20);
      calls.push_back({parent = story_.add(state), evaluates_afterwards, below(2) == 0});
    }
    return calls;
  }

  // Says whether anything was saved.
  bool make_call(ManagerCore& manager, int rank, const Call& call) const {
    const Story::State& planned = story_[call.number];
    const TrainedState state(rank, ranks_, call.number, planned.is_nan);
    const auto save = [&](const Metrics& metrics) {
      const bool is_due = manager.step_is_due(planned.step, false, metrics);
      if (is_due) manager.save(state.saving(), metrics, {});
      return is_due;
    };
    const Metrics metrics =
        planned.loss && rank == 0 ? Metrics{{"loss", *planned.loss}} : Metrics();
    const bool has_saved = planned.loss && call.evaluates_afterwards && save({});
    return save(metrics) || has_saved;
  }

  // The step to start from, if the user has to name one or wants to go back.
  std::optional<int32_t> choose_start(const std::set<int32_t>& stored) {
    if (found_.last_finite)
      return below(3) == 0 || *found_.last_finite == kNothing ? found_.newest : *found_.last_finite;
    std::vector<int32_t> earlier;
    std::ranges::copy_if(stored, std::back_inserter(earlier),
                         [&](int32_t it) { return story_.leads_to(it, found_.newest); });
    if (earlier.empty() || below(4) != 0) return std::nullopt;
    return earlier[below(std::ssize(earlier))];
  }

  // The job runs to its end, but after a power loss the disk is as it was at that moment.
  void live(int life) {
    const std::set<int32_t> stored = sound_steps();
    const bool overwrites = found_.failure || below(25) == 0;
    const std::optional<int32_t> chosen = overwrites ? std::nullopt : choose_start(stored);
    const int32_t start = overwrites ? kNothing : chosen.value_or(found_.newest);
    const bool has_finite = std::ranges::any_of(
        stored, [&](int32_t it) { return story_.leads_to(it, start) && !story_.is_nan(it); });
    const std::vector<Call> calls = plan_calls(start, has_finite);
    auto fault = static_cast<Fault>(overwrites ? 0 : below(3));
    if (ranks_ > 1 && life == 1 && !overwrites) fault = Fault::kDeadRank;
    const bool has_deltas = below(2) == 0;
    const bool closes = overwrites || below(2) == 0;
    const ManagerOptions options{.keep_last = 1 + below(2),
                                 .keep_best = 1,
                                 .metric = "loss",
                                 .every_steps = has_deltas && below(2) == 0 ? 1 : 1 + below(3),
                                 .overwrite = overwrites,
                                 .background = below(2) == 0,
                                 .reuse = below(3) == 0,
                                 .deltas = has_deltas,
                                 .persist_every = has_deltas && below(4) != 0 ? 1 : 2 + below(6)};
    Server follower(store_.uncached(), "latest");

    struct Heard {
      int32_t newest = kNothing;
      size_t calls = 0;
      std::set<int32_t> saved{};
    };
    Heard heard;
    std::optional<Heard> heard_at_loss;
    std::mutex hearing;
    std::function<void()> after_loss;
    // A later rank's file may be the last change without rank 0's marker before it.
    const auto luck = static_cast<FragileFileSystem::Luck>(ranks_ == 1 ? below(3) : 2 * below(2));
    const int operations = (nodes_.empty() ? 90 : 160) - (store_.is_bucket() ? 40 : 0);
    int countdown = below(operations * ranks_ * static_cast<int>(calls.size()));
    int until_caching = below(std::max(countdown, 1) * 2);
    bool is_caching = false;
    disk_->before = [&](auto, auto&) {
      if (is_caching) return;
      if (until_caching-- == 0 && !after_loss) {
        is_caching = true;
        tally_["stale cache"] += store_.fill_next_caches() ? 1 : 0;
        is_caching = false;
      }
      if (countdown-- != 0) return;
      if (fault == Fault::kFailedOperation) throw StorageError("I/O error");
      if (fault != Fault::kPowerLoss) return;
      const std::scoped_lock lock(hearing);
      heard_at_loss = heard;
      after_loss = store_.lose_power(luck);
    };
    const auto job = [&](ManagerCore& manager, int rank) {
      const int32_t restored =
          restore(manager, rank, chosen ? std::optional(story_.step_of(*chosen)) : std::nullopt);
      // A copy that cannot be read just now is passed over, as a lost one is.
      if (restored != start && fault != Fault::kNone && fault != Fault::kPowerLoss)
        throw StorageError("it has fallen back");
      EXPECT_EQ(restored, start);
      Heard own;
      const auto hear = [&] {
        const std::scoped_lock lock(hearing);
        if (rank == 0) heard = own;
      };
      for (const Call& call : calls) {
        if (make_call(manager, rank, call)) own.saved.insert(own.newest = call.number);
        ++own.calls;
        if (call.waits) manager.wait(), hear();
        if (rank != 0 || !call.waits || !has_deltas || fault != Fault::kNone) continue;
        const int32_t served = follower.refresh();
        EXPECT_TRUE(served == own.newest || own.newest == kNothing || story_.is_nan(own.newest) ||
                    !nodes_.empty());
      }
      if (!closes) return manager.wait(), hear();
      own.newest = calls.back().number;
      const TrainedState last(rank, ranks_, own.newest, story_.is_nan(own.newest));
      manager.check_unsaved_step(last.saving());
      if (manager.last_step_is_due(ManagerCore::Closing::kClean))
        manager.save(last.saving(), {}, {});
      manager.close();
      hear();
    };
    const std::optional<std::string> failure =
        run_on_ranks(options, job, fault == Fault::kDeadRank ? below(60) : -1);
    disk_->before = [](auto, auto&) {};
    if (after_loss) after_loss();
    EXPECT_TRUE(!failure || fault == Fault::kDeadRank ||
                (fault == Fault::kFailedOperation && countdown < 0) ||
                (start == kNothing && store_.explains(*failure)))
        << *failure;

    heard = heard_at_loss.value_or(heard);
    note(overwrites ? "overwrite"
         : chosen   ? "rollback"
                    : "resume",
         formatted("from {}, every {}, heard of {} after {} calls{}", start, *options.every_steps,
                   heard.newest, heard.calls, closes ? ", closes" : ""));
    if (after_loss) note("power loss");
    if (failure) note(fault == Fault::kDeadRank ? "dead rank" : "failure", *failure);
    if (overwrites) has_had_damage_ = false;
    if (heard.newest != kNothing) story_.tips = {heard.newest}, harms_ = 0;
    saved_ = heard.saved;
    if (heard.newest == kNothing && (after_loss || failure)) story_.tips.insert(start);
    for (size_t i = 0; i < calls.size(); ++i) {
      const int32_t number = calls[i].number;
      const Story::State& state = story_[number];
      log_ += formatted("\n  {} is step {}, loss {}{}", number, state.step, state.loss.value_or(-1),
                        state.is_nan ? ", NaN" : "");
      if (i < heard.calls && state.loss) heard_losses_.insert(number), acknowledged_.insert(number);
      if (number > heard.newest && (after_loss || failure)) story_.tips.insert(number);
    }
  }

  // Two lives of one job, as two processes would be.
  void race() {
    if (found_.failure || found_.last_finite || story_.is_nan(found_.newest) || harms_ > 0) return;
    std::array<int32_t, 2> numbers{};
    for (int32_t& number : numbers)
      number = story_.add({story_.step_of(found_.newest) + 1 + below(2), found_.newest});
    std::array<bool, 2> has_won{};
    std::latch opened(2);
    const auto write = [&](size_t writer) {
      Run run(Location::resolve(run_), {.keep_last = 1, .keep_best = 1, .metric = "loss"});
      const TrainedState state(0, 1, numbers.at(writer));
      const auto target =
          run.tier_for_saving().target_for({{.step = story_.step_of(numbers.at(writer))}});
      KnownPlans plans;
      opened.arrive_and_wait();
      const auto failure = Failure::of([&] {
        write_and_commit(
            plan_save({.path = run_, .describe = state.saving(), .target = target}, plans));
      });
      has_won.at(writer) = !failure;
      EXPECT_TRUE(!failure || failure->kind == ErrorKind::kConflict) << failure->message();
      run.front().join();
    };
    std::jthread rival(write, 1);
    write(0);
    rival.join();
    note("race", formatted("of {} and {}, won by {} and {}", numbers[0], numbers[1], has_won[0],
                           has_won[1]));
    EXPECT_FALSE(has_won[0] && has_won[1]);
    if (has_won[0] || has_won[1]) story_.tips.clear();
    for (const size_t writer : {0, 1}) {
      EXPECT_TRUE(!has_won.at(writer) || sound_steps().contains(numbers.at(writer)));
      story_.tips.insert(numbers.at(writer));
    }
    // Either may have landed, and the further one then continues the run.
    const std::set<int32_t> stored = sound_steps();
    if (stored.contains(numbers[0]) && stored.contains(numbers[1]))
      siblings_.insert(numbers.begin(), numbers.end());
  }

  void damage() {
    const auto files = disk_->files();
    if (files.empty()) return;
    const auto& [path, bytes] = *std::next(files.begin(), below(std::ssize(files)));
    const Location file = Location::resolve(path);
    // A crash between the two copies of the record leaves one, which is then a file like any other.
    const auto is_copy_of_it = [&](const auto& other) {
      return other.second == bytes && other.first.ends_with(".pb");
    };
    const bool is_record = file.directory().path() == RunStore::kOnDisk &&
                           std::ranges::count_if(files, is_copy_of_it) > 1;
    if (is_record && std::exchange(has_damaged_record_, true)) return;
    const bool is_node_lost = !path.starts_with(RunStore::kOnDisk) && below(2) == 0;
    is_node_lost ? remove_tree(file.directory().directory()) : flip_byte(file, random_());
    store_.drop_late_requests();
    disk_->sync_all();
    note(is_node_lost ? "lost node" : is_record ? "damaged record" : "damage", path);
    harms_ += is_record ? 0 : 1;
    has_had_damage_ |= !is_record;
  }

  // It follows the advice of the errors, as a user would.
  Found look(bool read_only) {
    Found found;
    read_only &= Location::resolve(run_).stat().has_value();  // Or it is a mistyped path.
    found.failure = run_on_ranks({.read_only = read_only}, [&](ManagerCore& manager, int rank) {
      Found own;
      try {
        own.newest = restore(manager, rank);
      } catch (const DivergenceError& error) {
        const auto restore_after = [&](std::string_view words) {
          const size_t at = error.message().find(words);
          if (at == std::string_view::npos) return kNothing;
          return restore(manager, rank,
                         std::stoll(std::string(error.message().substr(at + words.size()))));
        };
        own.newest = restore_after("call restore(");
        own.last_finite = kNothing;
        const auto failure =
            Failure::of([&] { own.last_finite = restore_after("last finite step is "); });
        EXPECT_TRUE(!failure || has_had_damage_);
      }
      manager.close();
      if (rank == 0) found = own;
    });
    return found;
  }

  // `stored` are the steps that were in the main directory before the last life.
  void check(std::set<int32_t> stored) {
    const auto before = disk_->files();
    found_ = look(/*read_only=*/below(2) == 0);
    EXPECT_TRUE(disk_->files() == before) << "looking has changed the run";
    check_newest();
    if (found_.failure) return;
    stored.merge(saved_);
    if (!has_had_damage_) check_best_and_last_finite(stored);
    if (!has_had_damage_) check_kept_steps();
    const size_t which = below(2);
    const int32_t served = servers_.at(which).refresh();
    const int32_t chosen_anew = Server(store_.uncached(), which == 0 ? "latest" : "best").refresh();
    // What it has read stays sound, whatever has become of the files.
    EXPECT_TRUE(served == chosen_anew || chosen_anew == kNothing || has_had_damage_)
        << served << " " << chosen_anew;
    EXPECT_TRUE(!story_.is_nan(served) || has_had_damage_ || chosen_anew == kNothing);
  }

  // On a bucket, a late request may bring back the manifest of a step that has been pruned.
  void check_kept_steps() {
    const Location run = Location::resolve(store_.uncached());
    const History history = History::scan(run);
    for (const Step& step : std::views::reverse(history.entries())) {
      if (!step.counts() || !step.summary.needs_base()) continue;
      ++tally_["delta"];
      const TrainedState state;
      const auto failure =
          Failure::of([&] { state.restore((run / step.name).path()), state.number(); });
      EXPECT_TRUE(!failure || (store_.is_bucket() && &step != history.latest()))
          << failure->message();
    }
  }

  void check_newest() {
    const int spare_copies = nodes_.size() > 1 ? 1 : 0;
    const std::set<int32_t> stored = sound_steps();
    const int32_t newest = found_.newest;
    if (found_.failure) {
      note("refusal", *found_.failure);
      EXPECT_GT(harms_ + has_had_damage_ + store_.explains(*found_.failure), 0);
      EXPECT_TRUE(harms_ > spare_copies || story_.tips.contains(kNothing) ||
                  story_.tips.size() > 1);
      return;
    }
    log_ += formatted("\nfinds {}", newest);
    EXPECT_TRUE(story_.leads_to_any_tip(newest) || siblings_.contains(newest))
        << newest << " was given up";
    EXPECT_TRUE(newest != kNothing || story_.tips.contains(kNothing)) << "it starts afresh";
    EXPECT_TRUE(story_.tips.contains(newest) || harms_ > spare_copies ||
                (has_had_damage_ && story_.tips.size() > 1))
        << "steps are lost";
    for (const int32_t number : stored) {
      EXPECT_TRUE(!story_.leads_to_all_tips(number) ||
                  story_.step_of(number) <= story_.step_of(newest))
          << number << " is sound, and was passed over";
    }
    EXPECT_TRUE(story_.is_nan(newest) == found_.last_finite.has_value() || has_had_damage_);
    if (found_.last_finite) note("divergence");
    if (!story_.tips.contains(newest)) note("fallback");
  }

  void check_best_and_last_finite(const std::set<int32_t>& stored) {
    std::set<int32_t> promised = stored;
    promised.merge(acknowledged_);
    std::erase_if(promised, [&](int32_t it) {
      return !story_.leads_to(it, found_.newest) || story_.is_nan(it);
    });
    ManagerCore reader(run_, {.read_only = true});
    const std::optional<int64_t> best_step = reader.best().step;
    const TrainedState best;
    if (best_step) best.restore(reader.path(*best_step));
    EXPECT_TRUE(!best_step || story_.leads_to(best.number(), found_.newest))
        << "the best was given up";
    const double best_loss = best_step ? story_[best.number()].loss.value_or(NAN) : INFINITY;
    for (const int32_t number : promised) {
      // Its loss came after the step, and may not have been heard.
      const bool has_loss = story_[number].loss && heard_losses_.contains(number);
      EXPECT_TRUE(!has_loss || best_loss <= story_[number].loss) << number << " was better";
      EXPECT_TRUE(!found_.last_finite || !stored.contains(number) ||
                  story_.step_of(*found_.last_finite) >= story_.step_of(number))
          << number << " was finite too";
    }
    EXPECT_TRUE(!found_.last_finite || (!story_.is_nan(*found_.last_finite) &&
                                        story_.leads_to(*found_.last_finite, found_.newest)));
  }

  void check_that_nothing_is_left_over() {
    const bool overwrites = found_.failure.has_value();
    std::optional<int64_t> chosen;
    if (found_.last_finite) chosen = story_.step_of(found_.newest);
    const ManagerOptions options{.keep_last = 1, .overwrite = overwrites, .background = false};
    const auto failure = run_on_ranks(options, [&](ManagerCore& manager, int rank) {
      int32_t step = story_.step_of(restore(manager, rank, chosen));
      for (int saves = 0; saves < 4; ++saves) {
        const TrainedState state(rank, ranks_);
        step += 100;
        if (manager.step_is_due(step, false)) manager.save(state.saving(), {}, {});
      }
      manager.close();
    });
    EXPECT_FALSE(failure) << *failure;
    const Location run = Location::resolve(run_);
    std::vector<std::string> left;
    for (const FileInfo& entry : run.list()) {
      const Location path = run / entry.name;
      const auto failure = Failure::of([&] { ManifestReader{path}; });
      // Requests may still be on their way, and a record leaves its last revision.
      if (store_.is_bucket() && (!entry.is_directory || failure)) continue;
      if (entry.is_directory && (!Position::of_directory(entry.name) ||
                                 (failure && failure->kind != ErrorKind::kNotFound)))
        continue;
      left.push_back(entry.name);
      EXPECT_TRUE(!entry.is_directory || remove_strays(path, {.dry_run = true}).empty())
          << entry.name << " has " << join(path.fs().names(path.path()), ", ");
    }
    EXPECT_EQ(left.size(), nodes_.empty() || store_.is_bucket() ? 1 : 3) << join(left, ", ");
    for (const std::string& node : nodes_) EXPECT_EQ(steps_on(node).size(), 1);
  }

  std::mt19937 random_;
  Tally& tally_;
  int ranks_;
  std::vector<std::string> nodes_;
  RunStore store_;
  FragileFileSystem* disk_ = &store_.disk();
  std::string run_ = store_.run();
  std::array<Server, 2> servers_{Server(store_.uncached(), "latest"),
                                 Server(store_.uncached(), "best")};
  Story story_;
  Found found_;
  // Of the last life: the states whose loss, and whose save, has been acknowledged.
  std::set<int32_t> acknowledged_;
  std::set<int32_t> saved_;
  std::set<int32_t> heard_losses_;  // Of all lives.
  std::set<int32_t> siblings_;      // Both have landed in a race.
  int harms_ = 0;                   // Since the last acknowledgement.
  bool has_had_damage_ = false;
  bool has_damaged_record_ = false;
  std::string log_;
};

class RunModel : public ::testing::TestWithParam<RunStore::Kind> {};
INSTANTIATE_TEST_SUITE_P(
    On, RunModel,
    ::testing::Values(RunStore::Kind::kDisk, RunStore::Kind::kStaleMounts,
                      RunStore::Kind::kLaggingBucket),
    [](const auto& store) {
      return (std::array{"Disk", "StaleMounts", "LaggingBucket"}).at(store.index);
    });

TEST_P(RunModel, TheNewestTheBestAndTheLastFiniteStepRestoreAndLookingChangesNothing) {
  set_log_callback([](auto, auto&) {});
  const int64_t first = setting("TORCHCAIRN_FIRST_SEED", 0);
  const int64_t count = setting("TORCHCAIRN_SEQUENCES", 1000);
  Tally tally;
  for (int64_t seed = first; seed < first + count && !HasFailure(); ++seed) {
    SCOPED_TRACE(formatted("seed {}", seed));
    Sequence(GetParam(), seed, tally).run();
  }
  set_log_callback(nullptr);
  for (const char* event : {"resume", "rollback", "overwrite", "other names", "race", "power loss",
                            "failure", "dead rank", "damage", "damaged record", "lost node",
                            "fallback", "refusal", "divergence", "delta"}) {
    std::cout << formatted("{}: {}\n", event, tally[event]);
    EXPECT_GE(tally[event], count / 1000) << event;
  }
  if (GetParam() == RunStore::Kind::kDisk) return;
  const char* fault = GetParam() == RunStore::Kind::kStaleMounts ? "stale cache" : "late request";
  std::cout << formatted("{}: {}\n", fault, tally[fault]);
  EXPECT_GE(tally[fault], count / 2);
}

}  // namespace
}  // namespace torchcairn::test
