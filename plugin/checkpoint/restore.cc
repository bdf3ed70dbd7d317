#include "checkpoint/restore.h"

#include <algorithm>
#include <set>

#include "base/text.h"
#include "checkpoint/broadcast.h"
#include "group/operation.h"
#include "layout/box.h"

namespace torchcairn {
namespace {

constexpr std::string_view kPartlyWritten =
    ". The live state is partly written: restore it again before using it";

// Keeps the items of `common` that are in `other` too.
void keep_common(Value::List& common, const Value& other) {
  std::set<std::string> present;
  for (const Value& item : other.as_list()) present.insert(item.to_string());
  std::erase_if(common, [&](const Value& item) { return !present.contains(item.to_string()); });
}

class Restoration {
 public:
  explicit Restoration(const RestoreRequest& request)
      : request_(request),
        options_(request.options),
        operation_(options_.group, "restore", options_.timeout) {}

  Restored run(const SourceOpener& open, const std::function<const LiveState&()>& describe) && {
    agree([&] {
      live_ = &describe();
      result_.source = open();
      find_match();
      if (request_.review) request_.review(result_);
    });
    Source::Reading reading;
    operation_.all(Round::kMore, [&] {
      if (options_.strict) check_complete();
      reading = result_.source->prepare(make_requests(), options_.io);
    });
    try {
      for (size_t i = 0; i < result_.reads.size(); ++i) {
        if (is_in_place(result_.reads[i])) result_.arrays[i]->mark_written();
      }
      operation_.all(replicas_.empty() ? Round::kLast : Round::kMore, reading);
      if (!replicas_.empty()) broadcast_arrays(operation_, replicas_, options_.io);
    } catch (const CheckpointError& error) {
      if (std::ranges::none_of(result_.reads, is_in_place)) throw;
      throw_error(error.kind(), formatted("{}{}", error.message(), kPartlyWritten));
    }
    return std::move(result_);
  }

 private:
  static bool is_in_place(const TensorRead& read) {
    return read.destination == Destination::kInPlace;
  }

  void find_match() {
    Source& source = *result_.source;
    const bool grouped = options_.group != nullptr;
    static_cast<Match&>(result_) =
        match(source.graph(), live_->graph, live_->parameters,
              {.selection = Selection(options_.select),
               .renames = Renames(options_.rename),
               .within = request_.within,
               .cast = options_.cast,
               .by_name = request_.by_name,
               .rank = grouped ? operation_.rank() : request_.rank,
               .world_size = grouped ? operation_.size() : request_.world_size,
               .same_contents = [&](TensorId a, TensorId b) {
                 return same_contents(source, a, b, options_.io);
               }});
  }

  const Sharding* sharding_of(const TensorRead& read) const {
    const bool follows_live = is_in_place(read) || read.destination == Destination::kLike;
    return follows_live ? live_->tensors[read.live].sharding.get() : nullptr;
  }

  // Whether the read fills an array with the whole saved tensor, as it was saved.
  bool is_replica(const TensorRead& read) const {
    const TensorSpec& spec = result_.source->graph().tensors[read.saved];
    const Sharding* sharding = sharding_of(read);
    return read.dtype == spec.dtype &&
           (sharding == nullptr || sharding->blocks == whole_blocks(spec.shape));
  }

  // The ranks must read the same save. A key is unused only if no rank uses it, as when each is a
  // stage of a pipeline.
  void agree(const std::function<void()>& prepare) {
    const auto offer = [&] {
      prepare();
      if (operation_.size() == 1) return Value();
      std::set<TensorId> replicas;
      for (const TensorRead& read : result_.reads) {
        if (options_.broadcast && is_replica(read)) replicas.insert(read.saved);
      }
      return Value::list({result_.source->summary().save_id, Value::list_of(result_.status.unused),
                          Value::list_of(replicas)});
    };
    Value::List unused;
    Value::List replicas;
    const auto take = [&](int rank, const Value& message) {
      if (operation_.size() == 1) return;
      const Value::List& parts = message.as_list();
      if (parts[0] != Value(result_.source->summary().save_id)) {
        throw ReplacedError(
            formatted("ranks 0 and {} opened different checkpoints. Give all ranks the same path, "
                      "and do not replace it during the restore",
                      rank));
      }
      if (rank == 0) std::tie(unused, replicas) = std::pair(parts[1].as_list(), parts[2].as_list());
      keep_common(unused, parts[1]);
      keep_common(replicas, parts[2]);
    };
    const auto decide = [&] { return Value::list({Value::list(unused), Value::list(replicas)}); };
    const auto common = operation_.exchange<Value, Value>(
        Round::kMore, {.offer = offer, .take = take, .decide = decide});
    if (operation_.size() == 1) return;

    Status& status = result_.status;
    status.unused.clear();
    for (const Value& key : common.as_list()[0].as_list()) status.unused.push_back(key.as_string());
    std::erase_if(status.pending, [&](const std::string& key) {
      return !std::ranges::binary_search(status.unused, key);
    });
    for (const Value& id : common.as_list()[1].as_list()) replicas_[id.as_int()] = {};
    choose_readers(replicas_, result_.source->graph(), operation_.size());
  }

  void check_complete() const {
    if (result_.status.is_complete()) return;
    Status shown = result_.status;
    shown.pending.clear();
    std::string table = shown.to_string();
    table.replace(0, table.find(' '), "matching");  // Nothing has been restored.
    throw MismatchError(formatted("{} does not match the live state, which is unchanged:\n{}\n{}",
                                  quote(result_.source->path()), table, advice()));
  }

  std::string advice() const {
    const Status& status = result_.status;
    const auto rename = status.suggested_rename();
    std::optional<std::string> whole_object;
    if (rename && rename->second.empty()) whole_object = rename->first;
    if (options_.select.size() == 1 && options_.rename.empty() && status.restored.empty() &&
        status.missing.empty() && status.mismatched.empty()) {
      whole_object = options_.select[0];
    }
    if (!whole_object)
      return "Use select to restore a part, or strict=False to restore what matches";
    const std::string key = quote(*whole_object);
    return formatted("If the live state is what was saved as {}, pass {{{}: state}} with select={}",
                     key, key, key);
  }

  // For the tensors whose size the checkpoint alone decides.
  void check_new_sizes(const std::vector<std::optional<std::string_view>>& keys) const {
    std::vector<ReadRequest> requests;
    for (const TensorRead& read : result_.reads) {
      if (is_in_place(read) || sharding_of(read) != nullptr) continue;
      requests.push_back({read.saved, keys[read.saved].value_or(""), nullptr,
                          whole_blocks(result_.source->graph().tensors[read.saved].shape)});
    }
    result_.source->check_sizes(requests, options_.io);
  }

  std::span<const ReadRequest> make_requests() {
    const Graph& saved = result_.source->graph();
    entries_ = walk_keys(saved);
    const auto keys = tensor_keys(saved, entries_);
    check_new_sizes(keys);
    requests_.reserve(result_.reads.size());
    for (const TensorRead& read : result_.reads) {
      const Shape& shape = saved.tensors[read.saved].shape;
      const Sharding* sharding = sharding_of(read);
      std::shared_ptr<Array> array = read.live == kNoId ? nullptr : live_->tensors[read.live].array;
      if (!is_in_place(read)) {
        array = request_.make_array(read.dtype, sharding != nullptr ? array->shape() : shape,
                                    read.destination, array.get());
      }
      result_.arrays.push_back(array);

      const auto replica = replicas_.find(read.saved);
      if (replica != replicas_.end() && replica->second.array == nullptr && is_replica(read)) {
        replica->second.array = array.get();
        if (replica->second.reader != operation_.rank()) continue;
      }
      requests_.push_back({read.saved, keys[read.saved].value_or(""), array.get(),
                           sharding != nullptr ? sharding->blocks : whole_blocks(shape)});
    }
    return requests_;
  }

  const RestoreRequest& request_;
  const RestoreOptions& options_;
  GroupOperation operation_;
  const LiveState* live_ = nullptr;
  Restored result_;
  std::vector<KeyEntry> entries_;
  std::vector<ReadRequest> requests_;
  Replicas replicas_;
};

}  // namespace

Restored restore_state(const SourceOpener& open, const std::function<const LiveState&()>& describe,
                       const RestoreRequest& request) {
  return Restoration(request).run(open, describe);
}

void apply_together(const RestoreOptions& options, const std::function<void()>& apply) {
  GroupOperation(options.group, "end of the restore", options.timeout).all(Round::kLast, apply);
}

void amend_status(Status& status, Status refused, const RestoreOptions& options) {
  const Selection wanted = Renames(options.rename).apply(Selection(options.select));
  std::erase_if(refused.missing,
                [&](const std::string& key) { return wanted.of(key) == Selected::kNo; });
  for (const auto list : {&Status::missing, &Status::unused, &Status::cast}) {
    std::ranges::copy(refused.*list, std::back_inserter(status.*list));
  }
  status.reasons.insert(refused.reasons.begin(), refused.reasons.end());
  const std::set<std::string> unused(refused.unused.begin(), refused.unused.end());
  std::erase_if(status.restored, [&](const std::string& key) {
    return unused.contains(key) || refused.reasons.contains(key);
  });
  tidy_status(status);
  if (!options.strict || status.is_complete()) return;
  throw MismatchError(
      formatted("a module that loads its own state found differences:\n{}\nUse strict=False to "
                "restore what matches{}",
                status.to_string(), kPartlyWritten));
}

void absorb_status(Status& status, std::string_view key, const Status& later) {
  const auto is_redone = [&](const std::string& other) { return is_under(other, key); };
  for (const auto list :
       {&Status::restored, &Status::missing, &Status::unused, &Status::pending, &Status::cast}) {
    std::erase_if(status.*list, is_redone);
    std::ranges::copy(later.*list, std::back_inserter(status.*list));
  }
  std::erase_if(status.reasons, [&](const auto& reason) { return is_redone(reason.first); });
  status.reasons.insert(later.reasons.begin(), later.reasons.end());
  tidy_status(status);
}

}  // namespace torchcairn
