#include "public/library.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "base/language.h"
#include "torchcairn/distributed.h"

namespace torchcairn::ops {
namespace {

using c10::DispatchKey;

// A subclass such as DTensor would fail to explain an op that it does not know. The kernel refuses
// it instead, by key and on every rank. Modes, which tracing relies on, still see the op.
void skip_subclasses(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  keys = keys & c10::after_ADInplaceOrView_keyset;
  if (!c10::impl::TorchDispatchModeTLS::any_modes_set()) keys = keys.remove(DispatchKey::Python);
  const InTorchScript language;
  op.redispatchBoxed(keys, stack);
}

}  // namespace

std::shared_ptr<Group> group_named(const GroupName& name) {
  return name ? process_group(*name) : nullptr;
}

void define(torch::Library& library, const char* schema, torch::CppFunction kernel) {
  // No schema marks the tensors that it fills: TorchScript deletes a call whose marked list is a
  // literal. The Python package tells torch.compile about them.
  c10::FunctionSchema parsed = torch::schema(schema, c10::AliasAnalysisKind::CONSERVATIVE);
  const std::string name = parsed.name();
  // The first keeps tracing from running the op on constants, and the second keeps it out of CUDA
  // graphs.
  const std::vector tags = {at::Tag::nondeterministic_seeded, at::Tag::cudagraph_unsafe};
  library.def(std::move(parsed), tags);

  const auto implement = [&](DispatchKey key, torch::CppFunction function) {
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  implement(DispatchKey::CompositeExplicitAutograd, std::move(kernel));
  implement(DispatchKey::ADInplaceOrView,
            torch::CppFunction::makeFromBoxedFunction<&skip_subclasses>());
  // The fallbacks of the last three would pass on resolved copies, and a restore would fill those.
  for (const auto key : {DispatchKey::Autograd, DispatchKey::Conjugate, DispatchKey::Negative,
                         DispatchKey::ZeroTensor}) {
    implement(key, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace torchcairn::ops
