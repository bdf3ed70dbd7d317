// The pickles that LibTorch writes, as a description. Nothing that they name is looked up.
#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

namespace torchcairn::libtorch {

// Items can be shared, and can contain themselves.
struct Item {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kDouble,
    kString,
    kList,
    kTuple,
    kDict,     // Its parts are keys and values in turn.
    kGlobal,   // A class or a function.
    kCall,     // Of a global. Its one part is the tuple of arguments.
    kObject,   // Of a global. Its one part, if it has any, is its state.
    kStorage,  // Its one part says where the bytes are.
  };
  using Attributes = std::vector<std::pair<std::string_view, const Item*>>;

  Kind kind = Kind::kNone;
  int64_t number = 0;
  double real = 0;
  std::string_view text{};    // A string, or a global's name.
  std::string_view module{};  // A global's.
  std::vector<const Item*> parts{};

  // These throw CorruptionError for an item of another form.
  const Item& as(Kind expected) const;
  const Item& part(size_t index) const;
  Attributes attributes() const;
  const Item& attribute(std::string_view name) const;

  std::string global_name() const { return std::string(module).append(".").append(text); }
};

class Pickle {
 public:
  // Throws CorruptionError unless it is whole, and UnsupportedError if LibTorch would not write it.
  explicit Pickle(std::string bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Item& root() const { return *root_; }

 private:
  std::string bytes_;
  std::deque<Item> items_;
  const Item* root_;
};

}  // namespace torchcairn::libtorch
