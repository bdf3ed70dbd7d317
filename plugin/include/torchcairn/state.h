// What is saved and restored: a nest of modules, optimizers, tensors and values.
//
//   State state = {{"model", model}, {"optimizer", optimizer}, {"epoch", &epoch}};
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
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
class Optimizer;
}
namespace torch::jit {
struct Object;
}
namespace torch::inductor {
class AOTIModelPackageLoader;
}

namespace torchcairn {

class State;
class Stateful;

// Teaches a State a type, your own or not. It may then stand anywhere, also in a container.
//
//   template <>
//   struct torchcairn::StateTraits<Point> {
//     static State state(Point& point) { return {{"x", &point.x}, {"y", &point.y}}; }
//   };
//
// Each save and restore calls state() anew. If a restore has to make a T, as for a vector that was
// longer, it calls `static T make()` if there is one, and else the default constructor.
template <typename T>
struct StateTraits {};

namespace detail {

template <typename T>
concept HasTraits = !std::is_const_v<T> && !std::same_as<T, State> && requires(T& object) {
  { StateTraits<T>::state(object) } -> std::same_as<State>;
};

// The bases of the traits that come with the library.
struct ForVariables {};  // A copy could be taken for the original, so it takes a &.
struct ForObjects {};

template <typename T, typename Mark>
concept IsMarked = std::derived_from<StateTraits<T>, Mark>;

// A std::map or std::unordered_map of tensors by name, or a torch::OrderedDict.
template <typename T>
concept TensorMap =
    std::same_as<T, torch::OrderedDict<std::string, at::Tensor>> ||
    (std::same_as<typename T::key_type, std::string> &&
     std::same_as<typename T::mapped_type, at::Tensor> && !std::derived_from<T, Stateful>);

// Such as torch::nn::Linear or Sequential, or an AnyModule.
template <typename T>
concept Holder = requires(const T& holder) {
  holder.ptr()->named_parameters();
  holder.is_empty();
};

template <typename T>
concept SharedPointer = std::same_as<T, std::shared_ptr<typename T::element_type>>;
template <typename T>
concept UniquePointer =
    std::same_as<T, std::unique_ptr<typename T::element_type, typename T::deleter_type>>;

// Without a &, it stands for what it points to.
template <typename T>
concept Handle =
    std::same_as<T, at::Tensor> || std::same_as<T, std::vector<at::Tensor>> || TensorMap<T> ||
    std::same_as<T, at::Generator> || SharedPointer<T> || UniquePointer<T> ||
    (!std::same_as<T, State> && std::is_class_v<T> &&
     (Holder<T> || std::derived_from<T, torch::jit::Object>));

// What a State may share the ownership of.
template <typename T>
concept Pointee = HasTraits<T> || (std::is_const_v<T> && std::derived_from<T, torch::nn::Module>);

// Assigns what has been accepted. It is empty if there is nothing to do.
using Assignment = std::function<void()>;
// Converts what was saved, changing nothing. It throws CheckpointError to refuse it, and is tried
// first with stand-ins for the tensors.
using Accept = std::function<Assignment(const State& saved)>;

template <typename T>
State refer_to(T& object);
template <typename T>
State copy_of(const T& constant);
template <typename T>
T rebuilt(const State& saved);

}  // namespace detail

// A State is live: each save sees its objects as they are then. What it is given by reference or by
// plain pointer must outlive it. Copies are cheap, and the nest itself never changes.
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

  // A variable of any type that has StateTraits. A save sees what it holds by then, and a restore
  // assigns to it.
  template <detail::HasTraits T>
    requires(!std::same_as<T, char>)
  State(T* variable) : State(detail::refer_to(*checked(variable))) {}
  // Pass a variable as &variable. A copy of it would never change, and would never be restored.
  template <detail::HasTraits T>
    requires(detail::IsMarked<T, detail::ForVariables> && !detail::Handle<T>)
  State(T& variable) = delete;

  // Objects need no &: modules, optimizers, schedulers, random engines and distributions, whatever
  // has LibTorch's save() and load(), and the types that you have taught it.
  template <detail::HasTraits T>
    requires(!detail::IsMarked<T, detail::ForVariables> && !detail::Handle<T>)
  State(T& object) : State(&object) {}
  State(const torch::nn::Module& module);
  State(const torch::nn::Module&&) = delete;
  State(torch::optim::Optimizer& optimizer);
  State(Stateful& object);
  // The constants of an AOTInductor package. This moves them into memory that can be written, so
  // the package must not be running.
  State(torch::inductor::AOTIModelPackageLoader& package);

  // Without a &, these stand for the tensors that they hold now, which are restored in place.
  State(const at::Tensor& tensor);
  State(const std::vector<at::Tensor>& tensors);
  template <detail::TensorMap Map>
  State(const Map& tensors) : State(dict(items_of(tensors))) {}
  State(const at::Generator& generator);

  // Without a &, these stand for the object that they hold now, and the State shares its ownership.
  // If all other owners let go of it, as after an assignment, saves and restores refuse it. That
  // does not apply to a temporary.
  State(const torch::jit::Object& script_module);
  State(torch::jit::Object&& script_module);
  template <typename Given, detail::SharedPointer Pointer = std::remove_cvref_t<Given>>
    requires(detail::Pointee<typename Pointer::element_type> ||
             std::same_as<typename Pointer::element_type, torch::inductor::AOTIModelPackageLoader>)
  State(Given&& pointer)
      : State(pointee(*checked(pointer.get()))
                  .sharing(pointer, /*has_variable=*/std::is_lvalue_reference_v<Given>)) {}
  template <typename Given, detail::Holder Holder = std::remove_cvref_t<Given>>
  State(Given&& holder)
      : State(pointee(*checked(holder.is_empty() ? nullptr : holder.ptr().get()))
                  .sharing(holder.ptr(), /*has_variable=*/std::is_lvalue_reference_v<Given>)) {}
  // Whatever the pointer points to at each save and restore.
  template <typename Given, detail::UniquePointer Pointer = std::remove_const_t<Given>>
    requires detail::Pointee<typename Pointer::element_type>
  State(Given& pointer) : State(asking([&pointer] { return pointee(*checked(pointer.get())); })) {}

  // A constant. A restore checks that the same number, text or container of those was saved, and
  // refuses other constants.
  template <detail::HasTraits T>
    requires(std::copy_constructible<T> && !detail::Handle<T> &&
             !detail::IsMarked<T, detail::ForObjects>)
  State(const T& constant) : State(detail::copy_of(constant)) {}
  State(const char* constant) : State(constant_of(checked(constant))) {}

  // The rest reads what load() returns and what a Stateful object is handed. Asking for the wrong
  // kind of thing is a MismatchError.

  bool is_tensor() const;
  at::Tensor tensor() const;
  // Also for lists and dicts that hold no tensors.
  Value value() const;
  template <detail::HasTraits T>
  T as() const {
    return detail::rebuilt<T>(*this);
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
  static State constant_of(Value value);
  // Stands for whatever `now` returns at each use.
  static State asking(std::function<State()> now);
  State keeping(std::shared_ptr<const void> owner) const;

 private:
  explicit State(std::shared_ptr<const Contents> contents, int /*disambiguation*/);
  static State tensor_or_none(const at::Tensor& tensor);
  State sharing(const std::shared_ptr<const void>& owner, bool has_variable) const;

  template <typename Object>
  static State pointee(Object& object) {
    if constexpr (detail::HasTraits<Object>) {
      return detail::refer_to(object);
    } else {
      return object;
    }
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
    if (pointer != nullptr) return pointer;
    throw InvalidArgumentError(
        "the state holds a null pointer. Pass a holder or smart pointer that may be empty with &");
  }

  std::shared_ptr<const Contents> contents_;
};

// For a type that converts its own state, like a Python object with these two methods. Unlike
// StateTraits, they are virtual.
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
