// What is saved and restored: a nest of modules, optimizers, tensors and values.
//
//   State state = {{"model", model}, {"optimizer", optimizer}, {"epoch", &epoch}};
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <istream>
#include <map>
#include <memory>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "torchcairn/layout.h"
#include "torchcairn/plain.h"

namespace at {
class Tensor;
struct Generator;
}  // namespace at
namespace torch {
template <typename Key, typename Value>
class OrderedDict;
}
namespace torch::nn {
class Module;
}
namespace torch::optim {
class LRScheduler;
class Optimizer;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim
namespace torch::serialize {
class InputArchive;
class OutputArchive;
}  // namespace torch::serialize
namespace torch::jit {
struct Object;
}
namespace torch::inductor {
class AOTIModelPackageLoader;
}

namespace torchcairn {

class Stateful;

namespace detail {

template <typename T>
concept HasArchive =
    requires(T& object, torch::serialize::OutputArchive& out, torch::serialize::InputArchive& in) {
      object.save(out);
      object.load(in);
    };

template <typename T, typename... Bases>
concept NoneOf = !(std::derived_from<T, Bases> || ...);

template <typename T>
concept Scheduler = std::derived_from<T, torch::optim::LRScheduler> && NoneOf<T, Stateful>;

template <typename T>
concept Archived =
    HasArchive<T> &&
    NoneOf<T, Stateful, torch::nn::Module, torch::optim::Optimizer, torch::optim::LRScheduler>;

template <typename T>
concept RandomEngine = NoneOf<T, Stateful> && requires(T& engine, std::iostream& stream) {
  engine.discard(1);
  stream << engine;
  stream >> engine;
};

// A std::map or std::unordered_map of tensors by name, or a torch::OrderedDict.
template <typename T>
concept TensorMap = std::same_as<T, torch::OrderedDict<std::string, at::Tensor>> ||
                    (std::same_as<typename T::key_type, std::string> &&
                     std::same_as<typename T::mapped_type, at::Tensor> && NoneOf<T, Stateful>);

}  // namespace detail

// A State is live: each save sees its objects as they are then. It shares the ownership of tensors,
// generators, module holders, smart pointers and TorchScript modules. What it is given by reference
// or by plain pointer must outlive it. Copies are cheap, and the nest itself never changes.
//
// A null pointer is an InvalidArgumentError.
class TORCHCAIRN_API State {
 public:
  using Items = std::vector<std::pair<std::string, State>>;

  // An empty dict.
  State();
  State(std::initializer_list<std::pair<std::string, State>> items);
  static State dict(Items items);
  static State list(std::vector<State> items);

  // Restored in place.
  State(const at::Tensor& tensor);
  // The tensors that these hold now. Pass a pointer to follow a container that changes.
  State(const std::vector<at::Tensor>& tensors);
  template <detail::TensorMap Map>
  State(const Map& tensors) : State(dict(items_of(tensors))) {}
  State(const at::Generator& generator);
  State(const torch::jit::Object& script_module);
  State(const torch::nn::Module& module);
  State(torch::optim::Optimizer& optimizer);
  State(Stateful& object);
  State(const torch::nn::Module&&) = delete;
  // The constants of an AOTInductor package. This moves them into memory that can be written, so
  // the package must not be running.
  State(torch::inductor::AOTIModelPackageLoader& package);

  // Its count of steps, and what a subclass writes if it has save() and load().
  template <detail::Scheduler Scheduler>
  State(Scheduler& scheduler) : State(scheduler_of(scheduler, archive_if_any(scheduler))) {}
  State(torch::optim::ReduceLROnPlateauScheduler& scheduler);

  // Whatever has LibTorch's save(OutputArchive&) and load(InputArchive&), such as a sampler.
  template <detail::Archived Object>
  State(Object& object) : State(*archive_if_any(object)) {}

  // Such as std::mt19937.
  template <detail::RandomEngine Engine>
  State(Engine& engine)
      : State(engine_of([&engine](std::ostream& out) { out << engine; },
                        [&engine](std::istream& in) -> std::function<void()> {
                          Engine saved = engine;
                          in >> saved;
                          return [&engine, saved] { engine = saved; };
                        })) {}

  // Any of the objects above.
  template <typename Object>
    requires std::constructible_from<State, Object&> && (!Plain<std::remove_const_t<Object>>) &&
             (!std::same_as<std::remove_const_t<Object>, std::vector<at::Tensor>>) &&
             (!detail::TensorMap<std::remove_const_t<Object>>)
  State(const std::shared_ptr<Object>& object)
      : State(State(*checked(object.get())).keeping(object)) {}

  // A module holder, such as torch::nn::Linear or Sequential, or an AnyModule.
  template <typename Holder>
    requires requires(const Holder& holder) { holder.ptr()->named_parameters(); }
  State(const Holder& holder) : State(holder.ptr()) {}

  // A variable, which a restore assigns to.
  template <Plain T>
    requires(!std::is_const_v<T>)
  State(T* variable)
      : State(variable_of([variable = checked(variable)] { return to_value(*variable); },
                          [variable](const Value& saved) -> std::function<void()> {
                            return [variable, value = from_value<T>(saved)] { *variable = value; };
                          })) {}
  // Takes the saved tensor's shape and dtype. It may be undefined.
  State(at::Tensor* variable);
  // Each takes the saved tensors, however many. One that fits is filled in place.
  State(std::vector<at::Tensor>* variable);
  template <detail::TensorMap Map>
  State(Map* variable)
      : State(tensors_of([variable = checked(variable)] { return dict(items_of(*variable)); },
                         [variable](const auto& tensors) {
                           variable->clear();
                           for (const auto& [name, tensor] : tensors) {
                             if constexpr (requires { variable->insert(name, tensor); }) {
                               variable->insert(name, tensor);
                             } else {
                               variable->emplace(name, tensor);
                             }
                           }
                         })) {}

  // A constant. A restore checks that the same was saved.
  template <Plain T>
  State(const T& constant) : State(constant_of(to_value(constant))) {}
  // Pass a variable as &variable. A copy of it would never change, and would never be restored.
  template <Plain T>
    requires(!std::is_const_v<T>)
  State(T& variable) = delete;
  State(const char* constant) : State(std::string(checked(constant))) {}

  // The rest reads what load() returns and what a Stateful object is handed. Asking for the wrong
  // kind of thing is a MismatchError.

  bool is_tensor() const;
  at::Tensor tensor() const;
  // Also for lists and dicts that hold no tensors.
  Value value() const;
  template <Plain T>
  T as() const {
    return from_value<T>(value());
  }

  // The entries of a dict, or of a list by the names "0", "1" and so on.
  Items items() const;
  bool contains(std::string_view name) const;
  // Both throw NotFoundError.
  State operator[](std::string_view name) const;
  State operator[](size_t index) const;

  // For the library's own use.
  struct Contents;
  static State of(Contents contents);
  const Contents& contents() const { return *contents_; }

 private:
  using Assigner = std::function<std::function<void()>(const Value&)>;

  explicit State(std::shared_ptr<const Contents> contents, int /*disambiguation*/);
  static State constant_of(Value value);
  static State variable_of(std::function<Value()> get, Assigner assigner);
  using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;
  static State tensors_of(std::function<State()> get, std::function<void(const NamedTensors&)> set);
  static State tensor_or_none(const at::Tensor& tensor);
  static State engine_of(std::function<void(std::ostream&)> write,
                         std::function<std::function<void()>(std::istream&)> read);
  static State archive_of(std::function<void(torch::serialize::OutputArchive&)> save,
                          std::function<void(torch::serialize::InputArchive&)> load);
  static State scheduler_of(torch::optim::LRScheduler& scheduler, std::optional<State> archive);
  State keeping(std::shared_ptr<const void> owner) const;

  template <typename Object>
  static std::optional<State> archive_if_any(Object& object) {
    if constexpr (detail::HasArchive<Object>) {
      return archive_of([&object](auto& archive) { object.save(archive); },
                        [&object](auto& archive) { object.load(archive); });
    }
    return std::nullopt;
  }

  template <typename Map>
  static Items items_of(const Map& tensors) {
    Items items;
    for (const auto& entry : tensors) {
      if constexpr (requires { entry.key(); }) {
        items.emplace_back(entry.key(), tensor_or_none(entry.value()));
      } else {
        items.emplace_back(entry.first, tensor_or_none(entry.second));
      }
    }
    return items;
  }

  template <typename T>
  static T* checked(T* pointer) {
    if (pointer == nullptr) throw InvalidArgumentError("the state holds a null pointer");
    return pointer;
  }

  std::shared_ptr<const Contents> contents_;
};

// For a type that converts its own state, like a Python object with these two methods. One whose
// members can be restored in place only needs a function that returns them as a State.
class TORCHCAIRN_API Stateful {
 public:
  virtual ~Stateful() = default;

  // Tensors and values.
  virtual State state_dict() const = 0;
  // Called after all tensors are read and all variables and optimizers are set. The tensors in
  // `saved` are new, and may be kept.
  virtual void load_state_dict(const State& saved) = 0;
};

// What a restore on another number of ranks does with per-rank state: fail, keep the live state,
// or give rank r that of saved rank r % n.
enum class Resize : uint8_t { kError, kKeep, kWrap };

// State that differs between ranks. Each rank gets its own back.
TORCHCAIRN_API State per_rank(State state, Resize resize = Resize::kError);

// PyTorch's default random generators, for each rank. It carries Python's and NumPy's along.
// On another number of ranks, new ranks keep their live generators, unless `resize` says otherwise.
TORCHCAIRN_API State rng(std::optional<Resize> resize = std::nullopt);

// A place for what only Python can use, such as its scheduler. It keeps what a restore finds under
// its key, and writes that in each save.
TORCHCAIRN_API State carried();

// Which part of a larger tensor a local one is.
struct Shard {
  // The part that `layout` gives to `rank`. A rank outside the mesh holds an empty tensor.
  Shard(Shape global_shape, Layout layout, int64_t rank)
      : global_shape(std::move(global_shape)), layout(std::move(layout)), rank(rank) {}
  // These boxes, joined along one axis.
  Shard(Shape global_shape, std::vector<Box> boxes)
      : global_shape(std::move(global_shape)), boxes(std::move(boxes)) {}

  Shape global_shape;
  std::optional<Layout> layout;
  int64_t rank = 0;
  std::vector<Box> boxes;
};

// An optimizer's state for a sharded parameter is sharded like it.
TORCHCAIRN_API State sharded(const at::Tensor& local, Shard shard);
// Marks tensors of a module or another state, by their keys within it. The rest are replicas.
TORCHCAIRN_API State with_shards(State state, std::map<std::string, Shard> shards);

}  // namespace torchcairn
