// A pickle of any binary protocol, as a description. Nothing that it names is looked up.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "torchcairn/errors.h"

namespace torchcairn::archives {

// Items can be shared, and can contain themselves.
struct Item {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kLongInt,  // The text has the number's bytes, the lowest first.
    kDouble,
    kString,  // Python 2's bytes too.
    kBytes,
    kList,
    kTuple,
    kDict,     // The parts are keys and values in turn.
    kGlobal,   // A class or a function.
    kObject,   // What a call of a global would give. Its parts are what is then put into that.
    kStorage,  // The one part says where the bytes are.
  };
  using Attributes = std::vector<std::pair<std::string_view, const Item*>>;

  Kind kind = Kind::kNone;
  int64_t number = 0;
  double real = 0;
  std::string_view text{};    // A string, or a global's name.
  std::string_view module{};  // A global's.
  std::vector<const Item*> parts{};
  const Item* arguments = nullptr;  // An object's.
  const Item* state = nullptr;

  // Whether the item is an object of the global with this full name.
  bool is_a(std::string_view name) const;
  // A dict's entry, or an object's attribute. Null if there is none.
  const Item* find(std::string_view name) const;
  // Of bytes or a bytearray, in any of their pickled forms.
  std::optional<std::string> bytes() const;

  // The accessors throw CorruptionError for an item of another form.
  const Item& as(Kind expected) const;
  const Item& part(size_t index) const;
  const Item& argument(size_t index) const { return as(Kind::kObject).arguments->part(index); }
  const Item& built_state() const;
  // A dict's keys and values in turn, also of an OrderedDict and its like.
  std::vector<const Item*> entries() const;
  // Of a tuple of integers, or a torch.Size.
  std::vector<int64_t> sizes() const;
  Attributes attributes() const;
  const Item& attribute(std::string_view name) const;

  bool is_mapping() const;
  std::string global_name() const { return std::string(module).append(".").append(text); }
};

class Pickle {
 public:
  struct CutShort : CorruptionError {
    CutShort() : CorruptionError("its pickle is cut short") {}
  };

  // Takes the first pickle in `bytes`. Throws CorruptionError unless that is whole, and
  // UnsupportedError past the limits.
  explicit Pickle(std::string bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Item& root() const { return *root_; }
  const std::deque<Item>& items() const { return items_; }
  size_t size() const { return size_; }

 private:
  std::string bytes_;
  std::deque<Item> items_;
  const Item* root_ = nullptr;
  size_t size_ = 0;
};

}  // namespace torchcairn::archives
