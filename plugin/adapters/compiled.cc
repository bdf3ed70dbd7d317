// An AOTInductor package as a State: the flat dict of its constants.
#include <ATen/ops/empty.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "adapters/describer.h"
#include "adapters/device_runtime.h"
#include "base/text.h"

namespace torchcairn {
namespace {

using Runner = torch::inductor::AOTIModelContainerRunner;

// The compiled code relies on the strides.
at::Tensor writable_copy(const at::Tensor& constant) {
  const at::Tensor bytes =
      at::empty({0}, constant.options().dtype(at::kByte)).set_(constant.storage()).clone();
  return at::empty({0}, constant.options())
      .set_(bytes.storage(), constant.storage_offset(), constant.sizes(), constant.strides());
}

// A package's constants may lie in the read-only pages of its library. This has it copy them into
// memory of its own, and returns them by their keys in the model.
std::map<std::string, at::Tensor> make_constants_writable(Runner& runner) {
  const auto constants = runner.extract_constants_map(/*use_inactive=*/false);
  std::map<std::string, at::Tensor> by_key;
  std::unordered_map<std::string, at::Tensor> by_name;
  for (const auto& [name, key] : runner.getConstantNamesToOriginalFQNs()) {
    const auto constant = constants.find(key);
    if (constant == constants.end()) continue;  // Such a constant is folded when the package runs.
    if (!constant->second.has_storage()) {
      with_key(UnsupportedError("freezing has packed it. Compile the package without freezing"),
               key);
    }
    const auto [known, is_new] = by_key.try_emplace(key);
    if (is_new) known->second = writable_copy(constant->second);
    by_name[name] = known->second;
  }
  runner.update_constant_buffer(by_name, /*use_inactive=*/true, /*validate_full_updates=*/false,
                                /*user_managed=*/true);
  runner.swap_constant_buffer();
  runner.free_inactive_constant_buffer();
  return by_key;
}

// The package queues this work on the default stream of the current device, and some versions of
// PyTorch do not wait for it.
void fold_constants(Runner& runner, const std::map<std::string, at::Tensor>& constants) {
  const auto on_device =
      std::ranges::find_if(constants, [](const auto& each) { return !each.second.is_cpu(); });
  if (on_device == constants.end()) return void(runner.run_const_fold(/*use_inactive=*/false));
  const c10::Stream stream(c10::Stream::DEFAULT, on_device->second.device());
  const DeviceScope scope(stream);
  runner.run_const_fold(/*use_inactive=*/false);
  mark_on(stream)();
}

// A weight that is not among the constants may be part of the code, where it would stay as it was.
void refuse_folded(const std::string& key, Status& status) {
  const auto is_own = [&](const std::string& it) { return is_under(it, key); };
  for (const std::string& saved : status.unused) {
    if (!is_own(saved) || last_segment(saved) == "num_batches_tracked") continue;
    status.reasons[saved] =
        "the package has no such constant, so compiling has folded it into the code or dropped it. "
        "Compile with aot_inductor.use_runtime_constant_folding and without freezing, or exclude "
        "it if the model does not use it";
  }
  std::erase_if(status.unused, is_own);
  // Tracing makes constants of the tensors that the code writes out.
  std::erase_if(status.missing, [&](const std::string& it) {
    return is_own(it) && (last_segment(it).starts_with("_tensor_constant") ||
                          last_segment(it).starts_with("lifted_tensor"));
  });
}

}  // namespace

State::State(torch::inductor::AOTIModelPackageLoader& package)
    : State(live_object([runner = package.get_runner(),
                         constants = make_constants_writable(*package.get_runner())](
                            Describer& describer, const std::string& key) {
        if (!describer.is_restoring()) {
          with_key(UnsupportedError("it is a compiled package, whose constants may be only some of "
                                    "the weights. Save the model that it was compiled from"),
                   key);
        }
        const VertexId vertex = describer.add_module("AOTIModelPackageLoader");
        for (const auto& [name, tensor] : constants)
          describer.add_module_entry(vertex, key, name, tensor, /*is_parameter=*/false);
        describer.add_review(std::bind_front(refuse_folded, key));
        describer.add_ending([runner, constants] { fold_constants(*runner, constants); });
        return vertex;
      })) {}

}  // namespace torchcairn
