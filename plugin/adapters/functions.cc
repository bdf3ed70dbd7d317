// The functions of torchcairn.h.
#include "adapters/key_options.h"
#include "adapters/lent_memory.h"
#include "adapters/restoration.h"
#include "interop/open.h"
#include "restore/load.h"
#include "save/save.h"
#include "torchcairn/torchcairn.h"
#include "training/warm_start.h"

namespace torchcairn {
namespace {

SaveRequest save_request(const std::string& path, const State& state, SaveOptions options) {
  return {path, [&state] { return describe(state, Purpose::kSave).live; }, std::move(options)};
}

State to_state(const Loaded& loaded) {
  return Rebuilder(loaded.graph, [&](TensorId id) { return tensor_of(*loaded.arrays[id]); })
      .build(kRoot);
}

}  // namespace

void save(const std::string& path, const State& state, SaveOptions options) {
  save_now(save_request(path, state, std::move(options)));
}

SaveHandle save_async(const std::string& path, const State& state, SaveOptions options) {
  SaveHandle handle;
  handle.save_ = save_in_background(save_request(path, state, std::move(options)));
  return handle;
}

void SaveHandle::wait() const {
  wait_for_snapshot();
  if (save_) save_->wait();
}

bool SaveHandle::done() const { return !save_ || save_->wait_for(0); }

void SaveHandle::wait_for_snapshot() const {
  if (save_) save_->wait_for_snapshot();
  end_finished_loans();
}

void wait_for_snapshots() {
  finish_snapshots();
  end_finished_loans();
}

Status restore(const std::string& path, const State& state, RestoreOptions options) {
  StateRestoration restoration(state, std::move(options));
  const auto describe = restoration.describer();
  const auto open = [&] { return open_address({.path = path, .use = use_of_restore(describe())}); };
  return restoration.finish(restore_state(open, describe, restoration.request()));
}

WarmStart warm_start(const std::string& path, const State& model, RestoreOptions options) {
  StateRestoration restoration(model, std::move(options));
  RestoreRequest request = restoration.request();
  Restored restored = warm_start(opener_for_weights(path), restoration.describer(), request);
  return {read_progress(*restored.source), restoration.finish(std::move(restored))};
}

std::string find_step(const std::string& run, const std::string& step) {
  const Located found = locate({run, step});
  if (!found.position) throw NotFoundError(found.location.quoted() + " is not a run with a step");
  return found.location.path();
}

State load(const std::string& path, const LoadOptions& options) {
  return to_state(load_state(opener_for(path), key_choice_in(options), options.io,
                             tensor_factory(options.device)));
}

State load_inference(const std::string& path, const LoadOptions& options) {
  if (const KeyChoice keys = key_choice_in(options);
      !keys.exclude.empty() || !keys.rename.empty() || !keys.functions.empty())
    throw InvalidArgumentError("load_inference takes one key in select. For more, use load");
  return to_state(
      load_inference_state(opener_for_weights(path), options, tensor_factory(options.device)));
}

std::string load_asset(const std::string& path, const std::string& name) {
  return load_asset(opener_for(path), name).contents;
}

CheckpointInfo inspect(const std::string& path) { return inspect_checkpoint(opener_for(path)); }

void verify(const std::string& path, const IoOptions& options) {
  verify_checkpoint(opener_for(path), options);
}

}  // namespace torchcairn
