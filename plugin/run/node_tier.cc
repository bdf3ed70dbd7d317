#include "run/node_tier.h"

#include "base/log.h"
#include "base/text.h"
#include "format/deltas.h"
#include "format/hash.h"
#include "format/manifest.h"
#include "format/names.h"
#include "group/store_transport.h"
#include "save/background.h"
#include "storage/privacy.h"

namespace torchcairn {
namespace {

constexpr int64_t kDefaultCopies = 2;

Nodes meet_nodes(const DirectoryTier& main, const ManagerOptions& options,
                 const std::string& folder) {
  const std::shared_ptr<Group>& group = options.save.group;
  GroupOperation meeting = main.operation(
      formatted("meeting of the nodes, with copies={}, persist_every={}, of",
                options.copies.value_or(kDefaultCopies), options.persist_every.value_or(0)));
  std::optional<Location> directory;
  meeting.all(Round::kMore, [&] {
    // An earlier manager of this process may still be writing there.
    if (!options.read_only) finish_background_saves();
    const Location root = Location::resolve(options.node_directory.value());
    if (root.is_on_object_store()) {
      throw InvalidArgumentError(formatted(
          "node_directory must be on the node's own memory or disk, but is {}", root.quoted()));
    }
    directory = private_directory(root / folder);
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

// Returns [name, the encoded summary], of which only the record counts.
Value plan_value(const Step& step) {
  Summary summary = step.summary;
  summary.save_id = new_save_id();
  summary.metadata = {};
  StepRecord& record = summary.record.emplace(step.record);
  record.step = step.position.step;
  record.recovery = step.position.recovery;
  return Value::list({step.name, encode(summary)});
}

NodeStep node_step_of(const Value& value) {
  Summary summary;
  decode(value.as_list().at(1).as_string(), summary);
  return {value.as_list()[0].as_string(), {summary.record.value_or(StepRecord())}};
}

}  // namespace

std::string folder_on_nodes(const Location& run, const std::optional<NodeLine>& line) {
  if (line && line->folder.starts_with("run-") && is_bare_name(line->folder)) return line->folder;
  std::string name = "run-";
  for (const char byte : hash_of(run.path()).substr(0, 8))
    name += formatted("{:02x}", static_cast<unsigned char>(byte));
  return name;
}

class NodeTier::Target final : public SaveTarget {
 public:
  Target(std::shared_ptr<NodeTier> tier, StepPlan plan)
      : tier_(std::move(tier)), step_{"", std::move(plan)} {}
  ~Target() override {
    const bool has_arrived = tier_->newest_ && tier_->newest_->name == step_.name;
    if (!has_arrived && !has_lost_rank_ && step_.name != tier_->unconfirmed_step_)
      tier_->node_folder_->drop(step_.name);
  }
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  std::string begin() override {
    std::string save_id = new_save_id(tier_->line_.branch);
    make_directories(directory_for(save_id));
    return save_id;
  }

  Location directory_for(const std::string& save_id) override {
    step_.name = step_.plan.position().name_on_nodes(save_id);
    tier_->node_folder_->add(step_.name);
    return tier_->nodes_.directory / step_.name;
  }

  // The step is whole here. Its delta is for the main directory, if that can take it.
  DeltaPlan plan_delta(const DeltaSummary& offer) override {
    return {offer, is_small_beside(offer.delta_bytes, offer.whole_bytes)};
  }

  bool commit(Manifest& manifest, int /*ranks*/) override {
    manifest.summary.record = step_.plan.record;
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
    log_info(formatted("saved {} to the nodes: {} in {}", step_.plan.position().to_string(),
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

NodeTier::NodeTier(std::shared_ptr<DirectoryTier> main, const ManagerOptions& options,
                   std::string folder)
    : main_(std::move(main)),
      options_(options),
      folder_(std::move(folder)),
      nodes_(meet_nodes(*main_, options, folder_)),
      node_folder_(std::make_shared<NodeFolder>(
          nodes_.directory,
          nodes_.map.is_first(options.save.group ? options.save.group->rank() : 0))) {
  options_.save.write_assets = nullptr;
}

NodeTier::~NodeTier() {
  if (!newest_ || !is_ahead() || !is_first_rank()) return;
  log_warning(formatted("{} is only on the nodes, and not in {}. close() on all ranks copies it",
                        newest_->plan.position().to_string(), main_->directory().quoted()));
}

// Returns a list of [name, the encoded summary or None].
Value NodeTier::list() {
  Value::List steps;
  for (const std::string& name : node_folder_->list()) {
    if (!Position::of_name_on_nodes(name)) continue;
    Value encoded;
    Failure::of([&] {
      Summary summary = ManifestReader(nodes_.directory / name).summary();
      summary.metadata = {};
      encoded = encode(summary);
    });
    steps.push_back(Value::list({name, encoded}));
  }
  return Value::list(std::move(steps));
}

void NodeTier::add_listed(const Value& message, std::map<std::string, Step>& steps) {
  for (const Value& listed : message.as_list()) {
    const std::string& name = listed.as_list().at(0).as_string();
    const Position position = Position::of_name_on_nodes(name).value_or(Position());
    Step& step =
        steps.try_emplace(name, Step{name, position, Standing::kCommitted, true}).first->second;
    if (step.readable || listed.as_list().at(1).is_none()) continue;
    decode(listed.as_list()[1].as_string(), step.summary);
    step.record = step.summary.record.value_or(StepRecord());
    step.readable = true;
  }
}

std::optional<Restored> NodeTier::restore(const Step& step,
                                          const std::function<const LiveState&()>& describe,
                                          const RestoreRequest& request) const {
  return restore_from_nodes(nodes_, step.name, describe, request);
}

std::optional<ShownFiles> NodeTier::show(const Step& step, const FileRequest& request) const {
  return show_from_nodes(nodes_, step.name, request,
                         {.group = options_.save.group, .timeout = options_.save.timeout});
}

// Returns [the main directory's step that is continued, the continued one if it is not there, those
// that are owed, the names that have to stay until the next save is safe].
Value NodeTier::start_branch(const std::optional<Step>& from, bool is_chosen,
                             std::span<const Step> steps, const std::optional<NodeLine>& line,
                             const Leaders& leaders) {
  line_ = NodeLine::with_new_branch();
  line_.folder = folder_;
  line_.run_path = main_->directory().path();
  divergence_ = {};
  has_diverged_ = false;
  std::optional<Step> parent = from && !from->is_on_nodes ? from : std::nullopt;
  std::vector<const Step*> on_nodes;
  for (const Step& step : steps) {
    if (!from || step.position > from->position) break;
    has_diverged_ = divergence_.has_diverged(step.summary);
    if (from->is_on_nodes && !step.is_on_nodes &&
        (step.readable || step.standing == Standing::kForeign))
      parent = step;
    if (from->is_on_nodes && step.is_on_nodes) on_nodes.push_back(&step);
  }
  const auto is_past_parent = [&](std::optional<Position> it) {
    return !parent || it > parent->position;
  };
  const auto finite =
      std::ranges::find_if(on_nodes.rbegin(), on_nodes.rend(), std::not_fn(&Step::diverged));
  const Step* last_finite = has_diverged_ && finite != on_nodes.rend() ? *finite : nullptr;
  Value continued;
  Value::List owed;
  std::vector<std::string> kept;
  for (const Step* step : on_nodes) {
    const bool is_best = !step->position.recovery && leaders.has(step->position.step);
    const bool is_owed = is_past_parent(step->position) && (is_best || step == last_finite);
    if (is_owed) owed.push_back(plan_value(*step));
    if (step->name == from->name && is_past_parent(step->position)) continued = plan_value(*step);
    if (is_owed || step->name == from->name) kept.push_back(step->name);
  }
  if (from && from->is_on_nodes) {
    for (const std::string& name : line.value().ancestors) {
      const std::optional<Position> position = Position::of_name_on_nodes(name);
      if (position < from->position && is_past_parent(position)) line_.ancestors.push_back(name);
    }
    line_.ancestors.push_back(from->name);
  }
  // What a resume has passed over is of no more use, but what a rollback has may be.
  for (const Step& step : steps) {
    if (is_chosen && step.is_on_nodes) kept.push_back(step.name);
  }
  return Value::list({parent ? parent->to_value() : Value(), continued,
                      Value::list(std::move(owed)), Value::list_of(kept)});
}

void NodeTier::continue_from(const std::optional<Step>& from, bool is_chosen,
                             std::span<const Step> steps, const std::optional<NodeLine>& line,
                             const Leaders& leaders) {
  const Value reply = main_->operation("branching of").from_first(Round::kLast, [&] {
    return start_branch(from, is_chosen, steps, line, leaders);
  });
  const Value::List& parts = reply.as_list();
  continued_ = parts.at(1).is_none() ? std::nullopt : std::optional(node_step_of(parts[1]));
  const bool is_same = newest_ && continued_ && newest_->name == continued_->name;
  if (is_same) continued_ = newest_;  // It may have more metrics than its manifest.
  if (!is_same && !(is_chosen && is_newest_own_)) {
    newest_ = continued_;
    is_newest_own_ = false;
  }
  owed_.clear();
  std::ranges::transform(parts.at(2).as_list(), std::back_inserter(owed_), node_step_of);
  std::set<std::string> kept;
  for (const Value& name : parts.at(3).as_list()) kept.insert(name.as_string());
  node_folder_->keep_only(std::move(kept));
  persister_.reset(parts.at(0).is_none() ? std::nullopt
                                         : std::optional(Step::of_value(parts[0]).position));
  unconfirmed_step_.clear();
  // Otherwise not before a save, in case the job is stopped for nodes that can still come back.
  if (options_.overwrite && !from) node_folder_->sweep();
}

// The first step always is, so that the run has one that no loss of nodes can take.
bool NodeTier::is_to_persist(const Position& position) const {
  const std::optional<int64_t> every = options_.persist_every;
  const std::optional<Position> last = persister_.furthest();
  if (!last || position == last) return true;
  if (persists_when_idle()) return persister_.ended() == persister_.uncollected();
  return !every || (!position.recovery && position.step % *every == 0) ||
         position.step / *every > last->step / *every;
}

// Only rank 0 knows whether the step will be persisted as one of the best, or since it is idle.
size_t NodeTier::backlog_for(const Position& position) const {
  return Persister::kBacklog + (!persists_when_idle() && is_to_persist(position) ? 0 : 1);
}

bool NodeTier::is_busy(const Position& position) const {
  return persister_.uncollected() - persister_.ended() >= backlog_for(position);
}

void NodeTier::make_room(const Position& position) {
  persister_.collect(std::exchange(known_to_have_ended_, 0));
  if (persister_.uncollected() >= backlog_for(position)) persister_.collect(1);
}

std::shared_ptr<SaveTarget> NodeTier::target_for(StepPlan plan) {
  node_folder_->sweep();
  return std::make_shared<Target>(shared_from_this(), std::move(plan));
}

std::optional<Location> NodeTier::continued() const {
  return continued_ ? std::optional(nodes_.directory / continued_->name) : std::nullopt;
}

void NodeTier::finish_save(const NodeStep& step, const Manifest* manifest,
                           GroupOperation operation) {
  const Location directory = nodes_.directory / step.name;
  const int64_t copies =
      std::min<int64_t>(options_.copies.value_or(kDefaultCopies), operation.size());
  SpreadCheckpoint(nodes_, step.name)
      .replicate(operation, manifest, static_cast<int>(copies),
                 options_.reuse && continued_ ? continued_->name : "");
  operation.all(Round::kMore, [&] { directory.fs().sync_directory(directory.path()); });

  node_folder_->drop(std::exchange(unconfirmed_step_, step.name));
  const Value reply = operation.from_first(Round::kLast, [&] {
    main_->guard().start_line(line_);
    const bool was_finite =
        !std::exchange(has_diverged_, divergence_.has_diverged(manifest->summary));
    return Value::list({persister_.ended(),
                        step.plan.is_best || is_to_persist(step.plan.position()),
                        was_finite && has_diverged_, step.plan.is_best});
  });
  unconfirmed_step_.clear();
  known_to_have_ended_ = reply.as_list().at(0).as_int();

  std::vector<NodeStep> copied = std::exchange(owed_, {});
  const bool follows_last_finite = reply.as_list().at(2).as_bool();
  if (follows_last_finite && continued_ && !persister_.has_persisted(continued_->name) &&
      std::ranges::count(copied, continued_->name, &NodeStep::name) == 0) {
    copied.push_back(*continued_);
  }
  for (NodeStep& earlier : copied) earlier.is_irreplaceable = true;
  newest_ = step;
  newest_->is_irreplaceable = reply.as_list().at(3).as_bool();
  continued_ = newest_;
  if (reply.as_list()[1].as_bool()) copied.push_back(*newest_);
  claim_newest();
  if (!copied.empty()) persister_.start(std::move(copied), step.name, std::move(operation));
  node_folder_->keep_only({step.name});
  node_folder_->sweep();
}

void NodeTier::add_metrics(StepPlan plan) {
  if (!continued_ || persister_.has(continued_->name)) {
    wait();
    main_->add_metrics(std::move(plan));
    return;
  }
  for (const auto& [name, value] : plan.record.metrics)
    continued_->plan.record.metrics[name] = value;
  const auto is_best = [&] { return plan.is_best; };
  const bool is_to_send =
      main_->operation("adding of metrics to").from_first(Round::kLast, is_best).as_bool();
  if (!newest_ || newest_->name != continued_->name) return;
  continued_->is_irreplaceable |= is_to_send;
  newest_ = continued_;
  if (is_to_send) send_newest();
}

void NodeTier::join() const {
  persister_.join();
  main_->join();
}

void NodeTier::wait() {
  known_to_have_ended_ = 0;
  persister_.collect(persister_.uncollected());
  main_->join();
}

void NodeTier::send_newest() {
  const NodeStep& newest = newest_.value();
  std::vector<NodeStep> copied = std::exchange(owed_, {});
  std::erase_if(copied, [&](const NodeStep& it) { return it.name == newest.name; });
  for (NodeStep& earlier : copied) earlier.is_irreplaceable = true;
  copied.push_back(newest);
  GroupOperation copying = main_->operation("last save to");
  copying.all(Round::kMore, [] {});
  persister_.start(std::move(copied), newest.name, std::move(copying));
}

// An earlier copy's failure has been logged, and this one makes up for it.
void NodeTier::persist_newest() {
  const std::optional<Failure> earlier = Failure::of([&] { wait(); });
  if (earlier && earlier->ends_collective_work()) earlier->raise();
  if (!is_ahead()) return;
  send_newest();
  wait();
}

void NodeTier::mark_closed() {
  const bool is_all_persisted = has_saved_ && !is_newest_unsent();
  if (is_all_persisted && newest_) NodeLine::note_closing(NodeLine::branch_of(newest_->name));
  if (!is_first_rank()) return;
  if (is_all_persisted) {
    if (const auto failure = Failure::of([&] { main_->guard().mark_closed(); }))
      log_info("the run is not marked as closed: " + failure->message());
  } else if (newest_ && !is_newest_own_) {
    log_warning(
        formatted("{} stays on the nodes alone, since this manager has not saved it. To copy it to "
                  "{}, pass it to save() before you close",
                  newest_->plan.position().to_string(), main_->directory().quoted()));
  }
}

}  // namespace torchcairn
