// The variables whose StateTraits need LibTorch or streams: tensors, enums and random engines.
#include <sstream>

#include "adapters/describer.h"

namespace torchcairn {
namespace {

// An optimizer may hold it, and would not notice a new one.
bool is_learnt(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && tensor.is_leaf();
}

// Memory that cannot be resized is someone else's, as after from_blob().
bool is_sole_owner(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && !tensor.requires_grad() && tensor.has_storage() &&
         tensor.storage().use_count() == 1 && tensor.storage().resizable();
}

State held_by(const at::Tensor& variable) {
  if (!variable.defined()) return Value();
  const bool is_aliased = !is_sole_owner(variable);
  return State::of({.vertex = {.kind = VertexKind::kTensor, .traits = {.resizable = true}},
                    .tensor = variable,
                    .tensor_traits = {.aliased = is_aliased}});
}

Assignment accept_tensor(at::Tensor& variable, const State& saved) {
  const at::Tensor tensor = detail::is_none(saved) ? at::Tensor() : saved.tensor();
  return [&variable, tensor] { variable = tensor; };
}

}  // namespace

State StateTraits<at::Tensor>::state(at::Tensor& tensor) {
  return State::asking([&tensor] {
    return is_learnt(tensor) ? State(tensor)
                             : detail::variable(std::bind_front(held_by, std::ref(tensor)),
                                                std::bind_front(accept_tensor, std::ref(tensor)));
  });
}

Value detail::enum_value(const State& saved) {
  Value value = saved.value();
  return value.type() == "enum" && !value.as_list().empty() ? value.as_list().back() : value;
}

// Text is the only form that the standard gives. A locale could group its digits.
State detail::text_of(std::function<void(std::ostream&)> write,
                      std::function<Assignment(std::istream&)> read) {
  const auto current = [write = std::move(write)] {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    write(text);
    return State::constant_of(text.str());
  };
  const auto accept = [read = std::move(read)](const State& saved) {
    std::istringstream text(saved.value().as_string());
    text.imbue(std::locale::classic());
    Assignment assignment = read(text);
    if (std::string rest; text.fail() || text >> rest)
      throw MismatchError("it was saved from another kind of random engine or distribution");
    return assignment;
  };
  return variable(current, accept, VariableKind::kGenerator);
}

}  // namespace torchcairn
