#include "save/save_target.h"

#include "base/log.h"
#include "base/text.h"
#include "format/removal.h"

namespace torchcairn {
namespace {

// How long NFS may take to show rank 0 a file that another machine has written.
constexpr double kFileVisibilityPatience = 60;

}  // namespace

SharedDirectory::SharedDirectory(Location directory, const SaveOptions& options,
                                 std::shared_ptr<StepRecorder> recorder, Stopwatch stopwatch,
                                 std::string id_prefix)
    : directory_(std::move(directory)),
      patience_(std::min(options.timeout / 4, kFileVisibilityPatience)),
      take_over_(options.take_over),
      recorder_(std::move(recorder)),
      stopwatch_(stopwatch),
      id_prefix_(std::move(id_prefix)) {
  if (take_over_ || options.expose_assets || !options.safetensors.empty())
    earlier_top_.emplace(directory_);
}

std::string SharedDirectory::begin() {
  recorder_ ? recorder_->before_beginning() : check_is_no_base(directory_);
  return commit_.emplace(directory_, take_over_.has_value(), id_prefix_).save_id();
}

void SharedDirectory::before_writing() {
  if (recorder_) recorder_->before_writing(commit_ ? commit_->save_id() : "");
  if (commit_) commit_->sync_marker();
}

void SharedDirectory::explain_loss() const {
  if (commit_) commit_->check_not_retired();
}

bool SharedDirectory::commit(Manifest& manifest, int ranks) {
  Commit::ReplaceCheck check;
  if (recorder_) {
    manifest.summary.record = recorder_->make_record(manifest.summary.save_id);
    recorder_->annotate(manifest.summary);
    check = std::bind_front(&StepRecorder::check_replaceable, recorder_.get());
  }
  const auto newer = earlier_top_ ? earlier_top_->written_since() : std::set<std::string>();
  commit_and_expose(
      directory_, manifest,
      [&] { commit_.value().finish(manifest, ranks == 1 ? 0 : patience_, check); }, newer);
  if (take_over_) remove_taken_over(directory_, manifest, *take_over_, newer);
  log_info(formatted("saved {}: {} in {}", directory_.path(),
                     size_text(manifest.summary.tensor_bytes), seconds_text(stopwatch_.seconds())));
  return recorder_ && recorder_->after_commit();
}

}  // namespace torchcairn
