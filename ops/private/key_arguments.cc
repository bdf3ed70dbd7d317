#include "private/key_arguments.h"

#include "base/parallel.h"
#include "base/text.h"
#include "private/wire.h"
#include "public/restore_arguments.h"

namespace torchcairn::ops {
namespace {

Pointer<KeyArguments> key_arguments(const Selecting& select, const Maybe<Strings>& exclude,
                                    const Renaming& rename, Strings functions, bool has_patterns) {
  return c10::make_intrusive<KeyArguments>(
      KeyChoice{
          to_selection(select), exclude.value_or(Strings()), to_map(rename), {}, has_patterns},
      std::move(functions));
}

}  // namespace

KeyChoice KeyArguments::choice_of(const Pointer<KeyArguments>& self) {
  KeyChoice choice = self->prefixes_;
  for (const std::string& name : self->functions_) {
    if (name == "rename") {
      choice.functions.rename = [self, name](const Strings& keys) {
        Strings renamed;
        for (const Value& key : self->ask(name, keys)) renamed.push_back(key.as_string());
        return renamed;
      };
      continue;
    }
    (name == "select" ? choice.functions.select
                      : choice.functions.exclude) = [self, name](const Strings& keys) {
      std::vector<bool> flags;
      for (const Value& flag : self->ask(name, keys)) flags.push_back(flag.as_bool());
      return flags;
    };
  }
  return choice;
}

Value::List KeyArguments::ask(const std::string& function, const Strings& keys) {
  std::unique_lock lock(mutex_);
  question_ = Value::list({function, Value::list_of(keys)});
  answers_.reset();
  while (!answers_) {
    throw_if_cancelled();
    answered_.wait_for(lock, std::chrono::milliseconds(20));
  }
  if (answers_->kind() != Value::Kind::kList) {
    throw CheckpointError(
        formatted("the function for {} raised {}", function, answers_->as_string()));
  }
  return answers_->as_list();
}

Maybe<at::Tensor> KeyArguments::take_question() {
  const std::scoped_lock lock(mutex_);
  const Maybe<Value> question = std::exchange(question_, std::nullopt);
  return question ? Maybe<at::Tensor>(to_wire(*question)) : std::nullopt;
}

void KeyArguments::answer(const std::string& answers) {
  const std::scoped_lock lock(mutex_);
  answers_ = from_wire(answers);
  answered_.notify_all();
}

void define_key_arguments(torch::Library& library) {
  using torch::arg;
  library.class_<KeyArguments>("_KeyArguments")
      .def(torch::init(key_arguments), "",
           {arg("select"), arg("exclude"), arg("rename"), arg("functions"), arg("has_patterns")})
      .def("take_question", &KeyArguments::take_question)
      .def("answer", &KeyArguments::answer);
}

}  // namespace torchcairn::ops
