#include "interop/libtorch/pickle.h"

#include <map>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"
#include "torchcairn/errors.h"

namespace torchcairn::libtorch {
namespace {

void expect_in_pickle(bool holds) {
  if (!holds) throw CorruptionError("its pickle is not as LibTorch writes it");
}

enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kFloat = 'G',
  kInt4 = 'J',
  kInt1 = 'K',
  kInt2 = 'M',
  kNone = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kString = 'X',
  kEmptyList = ']',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kPut1 = 'q',
  kPut4 = 'r',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kNewObject = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong = 0x8A,
};

class PickleMachine {
 public:
  PickleMachine(std::string_view bytes, std::deque<Item>& items) : rest_(bytes), items_(items) {}

  const Item* run() {
    for (auto opcode = take<Opcode>(); opcode != Opcode::kStop; opcode = take<Opcode>()) {
      if (++steps_ > kMaxFields || items_.size() > kMaxNodes)
        throw UnsupportedError(formatted("it holds more than {} things", kMaxNodes));
      step(opcode);
    }
    expect_in_pickle(stack_.size() == 1 && marks_.empty());
    return stack_[0];
  }

 private:
  using Kind = Item::Kind;

  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProtocol:
        take<uint8_t>();
        return;
      case Opcode::kMark:
        return marks_.push_back(stack_.size());
      case Opcode::kNone:
        return push({});
      case Opcode::kTrue:
        return push({Kind::kBool, 1});
      case Opcode::kFalse:
        return push({Kind::kBool, 0});
      case Opcode::kInt1:
        return push({Kind::kInt, take<uint8_t>()});
      case Opcode::kInt2:
        return push({Kind::kInt, take<uint16_t>()});
      case Opcode::kInt4:
        return push({Kind::kInt, take<int32_t>()});
      case Opcode::kLong:
        expect_in_pickle(take<uint8_t>() == sizeof(int64_t));
        return push({Kind::kInt, take<int64_t>()});
      case Opcode::kFloat:
        return push({Kind::kDouble, 0, std::bit_cast<double>(__builtin_bswap64(take<uint64_t>()))});
      case Opcode::kString:
        return push({.kind = Kind::kString, .text = take_text(take<uint32_t>())});
      case Opcode::kEmptyList:
        return push({Kind::kList});
      case Opcode::kEmptyDict:
        return push({Kind::kDict});
      case Opcode::kEmptyTuple:
        return push({Kind::kTuple});
      case Opcode::kTuple1:
        return push({.kind = Kind::kTuple, .parts = pop(1)});
      case Opcode::kTuple2:
        return push({.kind = Kind::kTuple, .parts = pop(2)});
      case Opcode::kTuple3:
        return push({.kind = Kind::kTuple, .parts = pop(3)});
      case Opcode::kTuple:
        return push({.kind = Kind::kTuple, .parts = pop_marked()});
      case Opcode::kAppends:
        return extend(Kind::kList, pop_marked());
      case Opcode::kSetItems:
        return extend(Kind::kDict, pop_marked());
      case Opcode::kBuild:
        return extend(Kind::kObject, pop(1));
      case Opcode::kPut1:
        return remember(take<uint8_t>());
      case Opcode::kPut4:
        return remember(take<uint32_t>());
      case Opcode::kGet1:
        return recall(take<uint8_t>());
      case Opcode::kGet4:
        return recall(take<uint32_t>());
      case Opcode::kGlobal:
        return push_global();
      case Opcode::kReduce:
        return push_result(Kind::kCall);
      case Opcode::kNewObject:
        return push_result(Kind::kObject);
      case Opcode::kPersistentId:
        return push({.kind = Kind::kStorage, .parts = pop(1)});
      case Opcode::kStop:
        break;
    }
    throw UnsupportedError(formatted("its pickle has the opcode {}, which LibTorch does not write",
                                     static_cast<int>(opcode)));
  }

  std::string_view take_text(size_t size) {
    expect_in_pickle(size <= rest_.size());
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <typename Number>
  Number take() {
    return read_fixed<Number>(take_text(sizeof(Number)), 0);
  }

  std::string_view take_line() {
    const std::string_view line = take_text(rest_.find('\n'));
    take_text(1);
    return line;
  }

  void push(Item item) { stack_.push_back(&items_.emplace_back(std::move(item))); }

  Item& top() {
    expect_in_pickle(!stack_.empty());
    return *stack_.back();
  }

  std::vector<const Item*> pop(size_t count) {
    expect_in_pickle(count <= stack_.size() - (marks_.empty() ? 0 : marks_.back()));
    std::vector<const Item*> popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<const Item*> pop_marked() {
    expect_in_pickle(!marks_.empty());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Kind kind, const std::vector<const Item*>& parts) {
    Item& item = top();
    expect_in_pickle(item.kind == kind && (kind != Kind::kDict || parts.size() % 2 == 0));
    item.parts.insert(item.parts.end(), parts.begin(), parts.end());
  }

  void remember(uint32_t place) { memo_[place] = &top(); }

  void recall(uint32_t place) {
    expect_in_pickle(memo_.contains(place));
    stack_.push_back(memo_[place]);
  }

  void push_global() {
    const std::string_view module = take_line();
    push({.kind = Kind::kGlobal, .text = take_line(), .module = module});
  }

  void push_result(Kind kind) {
    const std::vector<const Item*> both = pop(2);
    const Item& global = both[0]->as(Kind::kGlobal);
    // These only say what type a list or a dict has.
    if (global.module == "torch.jit._pickle" &&
        (global.text == "restore_type_tag" || global.text.ends_with("list"))) {
      // NOLINTNEXTLINE(*-const-cast): all items are this machine's own.
      return stack_.push_back(const_cast<Item*>(&both[1]->part(0)));
    }
    push({.kind = kind, .text = global.text, .module = global.module});
    if (kind == Kind::kCall) top().parts = {both[1]};
  }

  std::string_view rest_;
  std::deque<Item>& items_;
  std::vector<Item*> stack_;
  std::vector<size_t> marks_;  // Nothing below the last is popped.
  std::map<uint32_t, Item*> memo_;
  size_t steps_ = 0;
};

}  // namespace

const Item& Item::as(Kind expected) const {
  expect_in_pickle(kind == expected);
  return *this;
}

const Item& Item::part(size_t index) const {
  expect_in_pickle(index < parts.size());
  return *parts[index];
}

Item::Attributes Item::attributes() const {
  const Item& state = as(Kind::kObject).part(0).as(Kind::kDict);
  Attributes all;
  for (size_t i = 0; i < state.parts.size(); i += 2)
    all.emplace_back(state.part(i).as(Kind::kString).text, &state.part(i + 1));
  return all;
}

const Item& Item::attribute(std::string_view name) const {
  for (const auto& [own, item] : attributes()) {
    if (own == name) return *item;
  }
  throw CorruptionError("its pickle lacks the attribute " + quote(name));
}

Pickle::Pickle(std::string bytes)
    : bytes_(std::move(bytes)), root_(PickleMachine(bytes_, items_).run()) {}

}  // namespace torchcairn::libtorch
