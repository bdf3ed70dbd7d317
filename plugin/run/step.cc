#include "run/step.h"

#include <array>
#include <cmath>

#include "base/log.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "format/exposure.h"
#include "format/manifest.h"
#include "format/names.h"
#include "format/receipts.h"
#include "format/removal.h"
#include "format/torch_frame.h"
#include "graph/keys.h"

namespace torchcairn {
namespace {

const Value* field_of(const Value& metadata, std::string_view name, Value::Kind kind) {
  const Value* value = metadata.is_dict() ? metadata.find(name) : nullptr;
  return value != nullptr && value->kind() == kind ? value : nullptr;
}

// A trainer says in a checkpoint's metadata what a manager would record.
StepRecord record_in(const Value& metadata, int64_t step) {
  const auto field = std::bind_front(field_of, std::cref(metadata));
  StepRecord record{.step = step};
  if (const Value* number = field("step", Value::Kind::kInt)) record.step = number->as_int();
  if (const Value* metric = field("metric", Value::Kind::kString))
    record.metric = metric->as_string();
  if (const Value* mode = field("mode", Value::Kind::kString))
    record.maximize = mode->as_string() == "max";
  if (const Value* metrics = field("metrics", Value::Kind::kList);
      metrics != nullptr && metrics->is_dict()) {
    const Value::List& pairs = metrics->as_list();
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      const Value& number = pairs[i + 1];
      if (pairs[i].kind() != Value::Kind::kString) continue;
      if (number.kind() == Value::Kind::kDouble)
        record.metrics[pairs[i].as_string()] = number.as_double();
      if (number.kind() == Value::Kind::kInt)
        record.metrics[pairs[i].as_string()] = static_cast<double>(number.as_int());
    }
  }
  return record;
}

bool read_summary(const Location& path, const Naming& naming, Step& step) {
  const bool may_be_file = !naming.is_own() && has_checkpoint_ending(path.name());
  if (const auto info = may_be_file ? path.stat() : std::nullopt; info && !info->is_directory) {
    const std::optional<Summary> summary = summary_of_torch_file(path);
    step.summary = summary.value_or(Summary());
    step.standing = summary ? Standing::kCommitted : Standing::kAbsent;
    return step.is_file = summary.has_value();
  }
  try {
    step.summary = ManifestReader(path).summary();
    return true;
  } catch (const NotFoundError&) {
    step.standing = Standing::kUnfinished;
  } catch (const CorruptionError&) {
    return false;
  } catch (const StorageError&) {
    // A file that has the name of a step is none. A link counts while its target is out of reach.
    const std::optional<FileInfo> info = path.stat();
    if (!info || info->is_directory || info->is_link) throw;
    step.standing = Standing::kAbsent;
  }
  return false;
}

void read_manifest(const Location& path, const Naming& naming, Step& step) {
  if (!read_summary(path, naming, step)) return;
  step.readable = true;
  step.record = step.summary.record.value_or(
      naming.is_own() ? StepRecord() : record_in(step.summary.metadata, step.position.step));
  // In nested loops, a recovery point's epoch says nothing about its step.
  if (naming.is_by_time() || (step.position.recovery && step.summary.record))
    step.position.step = step.record.step;
  step.is_numbered = !naming.is_by_time() || step.summary.record ||
                     field_of(step.summary.metadata, "step", Value::Kind::kInt) != nullptr;
}

// With a guessed naming, only checkpoint files tell a step from a folder of an epoch's pictures.
Standing standing_without_manifest(const Location& path, const Naming& naming) {
  const Standing standing = standing_of(path, naming.marker());
  if (standing == Standing::kCommitted) return Standing::kUnfinished;  // Only just now.
  if (standing != Standing::kForeign || !naming.is_guess()) return standing;
  const bool is_file = !path.stat().value_or(FileInfo()).is_directory;
  const bool has_checkpoint =
      is_file ? has_checkpoint_ending(path.name())
              : std::ranges::any_of(path.list(), has_checkpoint_ending, &FileInfo::name);
  return has_checkpoint ? standing : Standing::kAbsent;
}

}  // namespace

std::string_view standing_name(Standing standing) {
  constexpr std::array kNames = {"absent", "unfinished", "foreign", "committed"};
  return kNames.at(static_cast<size_t>(standing));
}

Standing standing_of(const Location& path, const std::string& marker) {
  const std::optional<FileInfo> info = path.stat();
  if (!info) return Standing::kAbsent;
  if (!info->is_directory && summary_of_torch_file(path)) return Standing::kCommitted;
  if (!info->is_directory) return marker.empty() ? Standing::kForeign : Standing::kAbsent;
  std::vector<std::string> files = path.fs().names(path.path());
  std::erase_if(files, is_clutter);
  if (std::ranges::count(files, kManifestName) > 0 ||
      (path.is_on_object_store() && has_manifest(path)))
    return Standing::kCommitted;
  std::ptrdiff_t ours = 0;
  bool is_being_saved = false;
  for (const std::string& file : files) {
    const std::optional<std::string> id = save_id_of(file);
    ours += id ? 1 : 0;
    is_being_saved |= id && file == marker_name(*id);
  }
  // Data without a save under way is a checkpoint that has lost its manifest, and whatever else is
  // there is what it had exposed.
  if (ours > 0 && !is_being_saved) return Standing::kUnfinished;
  const bool is_foreign =
      marker.empty() ? std::ssize(files) > ours : std::ranges::count(files, marker) > 0;
  return is_foreign ? Standing::kForeign : Standing::kUnfinished;
}

std::optional<double> Step::metric(const std::string& metric) const {
  const auto found = record.metrics.find(metric);
  if (found == record.metrics.end() || std::isnan(found->second)) return std::nullopt;
  return found->second;
}

std::string Step::to_string() const {
  return position.to_string() + (is_on_nodes ? " on the nodes" : "");
}

Value Step::to_value() const {
  return Value::list({name, position.step, position.directory_name(), static_cast<int>(standing),
                      is_on_nodes, failure ? Value(static_cast<int>(failure->kind())) : Value(),
                      failure ? failure->message() : ""});
}

Step Step::of_value(const Value& value) {
  const Value::List& parts = value.as_list();
  const Position named = Position::of_directory(parts.at(2).as_string()).value_or(Position());
  Step step{parts[0].as_string(),
            {parts[1].as_int(), named.recovery},
            static_cast<Standing>(parts.at(3).as_int()),
            parts.at(4).as_bool()};
  if (!parts.at(5).is_none())
    step.failure.emplace(parts.at(6).as_string(), static_cast<ErrorKind>(parts[5].as_int()));
  return step;
}

std::string divergence_text(const Step& step, const Location& run) {
  return formatted("{} of {} has diverged: {} holds NaN or infinity", step.to_string(),
                   run.quoted(), key_text(step.summary.non_finite.value_or(NonFinite()).key));
}

Step read_step(const Location& run, const std::string& name, const Naming& naming) {
  const Location path = run / name;
  Step step{
      .name = name, .position = naming.position_of(name).value_or(Position()), .was_read = true};
  try {
    read_manifest(path, naming, step);
    if (naming.is_own() || (step.readable && !naming.is_by_time())) return step;
    const FileInfo info = path.stat().value_or(FileInfo());
    if (!step.readable) step.summary.time = info.modified;
    if (step.standing != Standing::kCommitted)
      step.standing = standing_without_manifest(path, naming);
    // By time, a link is another name for a checkpoint beside it.
    if (info.is_link && naming.is_by_time()) step.standing = Standing::kAbsent;
  } catch (const CancelledError&) {
    throw;
  } catch (const CheckpointError& error) {
    step.standing = Standing::kCommitted;
    step.readable = false;
    step.failure = error;
  }
  return step;
}

void remove_checkpoint(const Location& path, bool everything) {
  const std::optional<FileInfo> info = path.stat();
  if (!info) return;
  if (info->is_link || !info->is_directory) {
    if (info->is_link || everything || summary_of_torch_file(path)) path.fs().remove(path.path());
    return;
  }
  try {
    withdraw_exposed(path);
    delete_checkpoint(path);
  } catch (const NotFoundError&) {
    if (path.stat()) throw;  // Otherwise another removal has been quicker.
  }
  if (everything) remove_tree(path);
}

const Step* first_sound(const Location& run, std::span<const Step> steps,
                        const std::function<bool(const Step&)>& use, std::string_view advice) {
  std::optional<std::string> damage;
  for (const Step& step : steps) {
    const Stopwatch stopwatch;
    try {
      if (use(step)) return &step;
    } catch (const CorruptionError& error) {
      damage = error.message();
      if (&step == &steps.back()) break;
      log_warning(formatted("falling back from {} to {} after {}: {}", step.to_string(),
                            (&step + 1)->to_string(), seconds_text(stopwatch.seconds()), *damage));
    }
  }
  if (!damage) return nullptr;
  throw CorruptionError(
      formatted("no checkpoint in {} is sound. The oldest: {}{}", run.quoted(), *damage, advice));
}

}  // namespace torchcairn
