#include "manager/node_tier.h"

#include "base/log.h"
#include "base/text.h"
#include "checkpoint/background.h"
#include "format/hash.h"
#include "format/names.h"
#include "group/store_transport.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

constexpr int64_t kDefaultCopies = 2;

// Runs that share a node directory never touch each other's steps.
Location folder_on_node(const std::string& node_directory, const Location& main) {
  const Location root = Location::resolve(node_directory);
  if (root.fs().traits().is_object_store) {
    throw InvalidArgumentError(formatted(
        "node_directory must be on the node's own memory or disk, but is {}", root.quoted()));
  }
  std::string name = "run-";
  for (const char byte : hash_of(main.path()).substr(0, 8))
    name += formatted("{:02x}", static_cast<unsigned char>(byte));
  return root / name;
}

Nodes meet_nodes(const Location& main, const ManagerOptions& options) {
  const std::shared_ptr<Group>& group = options.save.group;
  GroupOperation meeting(
      group,
      formatted("opening of {} on its nodes, with copies={}, persist_every={}", main.quoted(),
                options.copies.value_or(kDefaultCopies), options.persist_every.value_or(0)),
      options.save.timeout);
  std::optional<Location> directory;
  meeting.all(Round::kMore, [&] {
    // An earlier manager of this process may still be writing there.
    finish_background_saves();
    directory = private_directory(folder_on_node(options.node_directory.value(), main));
  });
  NodeMap map = NodeMap::discover(meeting, directory.value());
  meeting.all(Round::kLast, [] {});
  if (meeting.rank() == 0 && options.copies > map.count()) {
    log_warning(formatted("copies is {}, but the ranks see only {} different node directories",
                          options.copies.value_or(0), map.count()));
  }
  return {std::move(map), std::move(directory.value()),
          options.transport || !group ? options.transport : store_transport(group),
          options.save.io};
}

std::shared_ptr<Tiers> open_tiers(Location main, ManagerOptions options,
                                  std::shared_ptr<HistoryGuard> guard,
                                  std::shared_ptr<Pruner> pruner) {
  Nodes nodes = meet_nodes(main, options);
  const int rank = options.save.group ? options.save.group->rank() : 0;
  auto shelf = std::make_unique<Shelf>(nodes.directory, nodes.map.is_first(rank));
  options.save.write_assets = nullptr;
  Branch branch(main);
  return std::make_shared<Tiers>(Tiers{std::move(main), std::move(options), std::move(guard),
                                       std::move(pruner), std::move(nodes), std::move(shelf),
                                       std::move(branch)});
}

}  // namespace

class NodeTier::Target final : public SaveTarget {
 public:
  Target(std::shared_ptr<NodeTier> tier, StepRecord record)
      : tier_(std::move(tier)), step_{{{record.step, record.recovery}}, std::move(record)} {}
  ~Target() override {
    const std::string name = step_.point.node_name();
    const bool has_arrived = tier_->newest_ && tier_->newest_->point == step_.point;
    if (!has_arrived && !has_lost_rank_ && name != tier_->in_doubt_)
      tier_->tiers_->shelf->drop(name);
  }
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  std::string begin() override {
    std::string save_id = new_save_id(tier_->tiers_->branch.id());
    make_directories(directory_for(save_id));
    return save_id;
  }

  Location directory_for(const std::string& save_id) override {
    step_.point.node_save = save_id;
    tier_->tiers_->shelf->add(step_.point.node_name());
    return tier_->tiers_->nodes.directory / step_.point.node_name();
  }

  bool commit(Manifest& manifest, int /*ranks*/) override {
    manifest.summary.record = step_.record;
    manifest_ = {manifest.summary, manifest.graph, std::move(manifest.table),
                 std::move(manifest.pieces)};
    return true;
  }

  void follow_up(GroupOperation operation) override {
    try {
      tier_->finish_save(step_, manifest_ ? &*manifest_ : nullptr, std::move(operation));
    } catch (const GroupError&) {
      has_lost_rank_ = true;
      throw;
    }
    if (!manifest_) return;
    log_info(formatted("saved {} to the nodes: {} in {}", step_.point.position.to_string(),
                       size_text(manifest_->summary.tensor_bytes),
                       seconds_text(stopwatch_.seconds())));
  }

 private:
  std::shared_ptr<NodeTier> tier_;
  NodeStep step_;
  std::optional<Manifest> manifest_;  // On rank 0.
  Stopwatch stopwatch_;
  bool has_lost_rank_ = false;  // Then the step may be whole, and is left for the restart.
};

NodeTier::NodeTier(Location main, const ManagerOptions& options,
                   std::shared_ptr<HistoryGuard> guard, std::shared_ptr<Pruner> pruner)
    : tiers_(open_tiers(std::move(main), options, std::move(guard), std::move(pruner))) {}

NodeTier::~NodeTier() {
  if (before_rollback_) newest_ = before_rollback_->first;
  if (!newest_ || is_newest_sent() || !is_first_rank()) return;
  log_warning(formatted("{} is only on the nodes, and not in {}. close() on all ranks copies it",
                        newest_->point.position.to_string(), tiers_->main.quoted()));
}

bool NodeTier::is_first_rank() const {
  return !tiers_->options.save.group || tiers_->options.save.group->rank() == 0;
}

bool NodeTier::is_newest_sent() const {
  return persister_.furthest() == newest_.value().point.position;
}

GroupOperation NodeTier::operation(const std::string& topic, double timeout) const {
  return {tiers_->options.save.group, formatted("{} {}", topic, tiers_->main.quoted()), timeout};
}

std::vector<ResumePoint> NodeTier::resume_order(const History& main,
                                                const std::set<std::string>& on_nodes) {
  return tiers_->branch.resume_order(main, on_nodes);
}

std::optional<Restored> NodeTier::restore(const ResumePoint& point,
                                          const std::function<const LiveState&()>& describe,
                                          const RestoreRequest& request) const {
  return SpreadCheckpoint(tiers_->nodes, point.node_name()).restore(describe, request);
}

void NodeTier::continue_from(const std::optional<ResumePoint>& point, const History& main,
                             std::span<const ResumePoint> needed,
                             const std::optional<StepRecord>& record) {
  const auto list_again = [&] { return list(), Value(); };
  const auto start_branch = [&] {
    const Branch::Start start = tiers_->branch.start_from(point, main);
    return Value::list(
        {start.parent ? ResumePoint{*start.parent}.to_value() : Value(), start.is_persisted});
  };
  const auto start =
      operation("branching of", tiers_->options.save.timeout)
          .exchange<Value, Value>(Round::kLast, {.offer = list_again, .decide = start_branch});
  const Value& parent = start.as_list().at(0);
  persister_.reset(parent.is_none() ? std::nullopt
                                    : std::optional(ResumePoint::of_value(parent).position));
  newest_.reset();
  if (record && point && !start.as_list().at(1).as_bool()) newest_ = {*point, *record};
  in_doubt_.clear();

  std::set<std::string> names;
  for (const ResumePoint& it : needed) {
    if (it.is_on_nodes()) names.insert(it.node_name());
  }
  tiers_->shelf->keep_only(std::move(names));
  // Otherwise not before a save, in case the job is stopped for nodes that can still come back.
  if (tiers_->options.overwrite) tiers_->shelf->sweep();
}

void NodeTier::note_restore(bool is_rollback) {
  if (!is_rollback) {
    before_rollback_.reset();
  } else if (!before_rollback_ && newest_ && !is_newest_sent()) {
    before_rollback_ = {*newest_, persister_.furthest()};
  }
}

void NodeTier::warn_of_unusable_steps(const std::vector<ResumePoint>& order) const {
  const std::optional<Position>& stray = tiers_->branch.furthest_stray();
  if (stray && (order.empty() || stray > order[0].position)) {
    log_warning(formatted(
        "a node has {}, but by nodes.pb in {} that does not count, and the next save removes it. "
        "The run has since been overwritten or has gone on from an earlier step, or else that file "
        "was deleted",
        stray->to_string(), tiers_->main.quoted()));
  }
  if (!tiers_->branch.expects_node_steps() || std::ranges::any_of(order, &ResumePoint::is_on_nodes))
    return;
  log_warning(formatted("none of these nodes has a step of {}, so any that were saved {} are lost",
                        tiers_->main.quoted(),
                        order.empty() ? "so far" : "after " + order[0].position.to_string()));
}

bool NodeTier::is_to_persist(const Position& position) const {
  const std::optional<int64_t> every = tiers_->options.persist_every;
  if (!every) return true;
  const int64_t last = persister_.furthest().value_or(Position()).step;
  return (!position.recovery && position.step % *every == 0) ||
         position.step / *every > last / *every;
}

void NodeTier::make_room(const Position& position) {
  persister_.collect(std::exchange(known_to_have_ended_, 0));
  if (is_to_persist(position) && persister_.uncollected() >= Persister::kBacklog)
    persister_.collect(1);
}

std::shared_ptr<SaveTarget> NodeTier::target_for(StepRecord record) {
  tiers_->shelf->sweep();
  return std::make_shared<Target>(shared_from_this(), std::move(record));
}

void NodeTier::finish_save(const NodeStep& step, const Manifest* manifest,
                           GroupOperation operation) {
  const std::string name = step.point.node_name();
  const Location directory = tiers_->nodes.directory / name;
  const int64_t copies =
      std::min<int64_t>(tiers_->options.copies.value_or(kDefaultCopies), operation.size());
  SpreadCheckpoint(tiers_->nodes, name).replicate(operation, manifest, static_cast<int>(copies));
  operation.all(Round::kMore, [&] { directory.fs().sync_directory(directory.path()); });

  tiers_->shelf->drop(std::exchange(in_doubt_, name));
  const Value ended = operation.from_first(Round::kLast, [&] {
    tiers_->branch.make_current();
    return Value(persister_.ended());
  });
  in_doubt_.clear();
  known_to_have_ended_ = ended.as_int();
  newest_ = step;
  before_rollback_.reset();
  if (is_to_persist(step.point.position)) persister_.start(step, std::move(operation));
  tiers_->shelf->keep_only({name});
  tiers_->shelf->sweep();
}

void NodeTier::wait() {
  known_to_have_ended_ = 0;
  persister_.collect(persister_.uncollected());
}

void NodeTier::persist_newest(double patience) {
  const std::optional<Failure> earlier = Failure::of([&] { wait(); });
  if (earlier && earlier->ends_collective_work()) earlier->raise();
  if (!newest_ || is_newest_sent()) return;
  operation("last save to", patience).all(Round::kLast, [] {});
  GroupOperation copying = operation("last save to", tiers_->options.save.timeout);
  copying.all(Round::kMore, [] {});
  persister_.start(*newest_, std::move(copying));
  wait();
}

void NodeTier::close(double patience) {
  if (const auto before = std::exchange(before_rollback_, std::nullopt)) {
    newest_ = before->first;
    persister_.reset(before->second);
  }
  persist_newest(patience);
  if (!newest_ || !is_first_rank()) return;
  if (const auto failure = Failure::of([&] { tiers_->branch.mark_persisted(); }))
    log_info("the run is not marked as closed: " + failure->message);
}

}  // namespace torchcairn
