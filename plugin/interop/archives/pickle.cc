#include "interop/archives/pickle.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/limits.h"
#include "base/text.h"
#include "format/little_endian.h"

namespace torchcairn::archives {
namespace {

void expect_in_pickle(bool holds) {
  if (!holds) throw CorruptionError("its pickle is not valid");
}

enum class Opcode : uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMarked = '1',
  kBytes4 = 'B',
  kBytes1 = 'C',
  kFloat = 'G',
  kIntText = 'I',
  kInt4 = 'J',
  kInt1 = 'K',
  kLongText = 'L',
  kInt2 = 'M',
  kNone = 'N',
  kPersistentId = 'Q',
  kReduce = 'R',
  kOldString4 = 'T',
  kOldString1 = 'U',
  kString4 = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kOldObject = 'o',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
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
  kLong1 = 0x8A,
  kLong4 = 0x8B,
  kString1 = 0x8C,
  kString8 = 0x8D,
  kBytes8 = 0x8E,
  kEmptySet = 0x8F,
  kAddToSet = 0x90,
  kFrozenSet = 0x91,
  kNewObjectWithKeywords = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray = 0x96,
};

class PickleMachine {
 public:
  PickleMachine(std::string_view bytes, std::deque<Item>& items) : rest_(bytes), items_(items) {}

  const Item* run() {
    for (auto opcode = take<Opcode>(); opcode != Opcode::kStop; opcode = take<Opcode>()) {
      if (++steps_ > kMaxFields || items_.size() > kMaxVertices)
        throw UnsupportedError(formatted("it holds more than {} things", kMaxVertices));
      if (!push_constant(opcode) && !push_container(opcode)) combine(opcode);
    }
    expect_in_pickle(stack_.size() == 1 && marks_.empty());
    return stack_[0];
  }

  size_t bytes_left() const { return rest_.size(); }

 private:
  using Kind = Item::Kind;
  using Parts = std::vector<const Item*>;

  // Each of the next two returns whether it has handled the opcode.
  bool push_constant(Opcode opcode) {
    switch (opcode) {
      case Opcode::kNone:
        return push_shared(none_, {});
      case Opcode::kTrue:
        return push_bool(true);
      case Opcode::kFalse:
        return push_bool(false);
      case Opcode::kInt1: {
        const auto number = take<uint8_t>();
        return push_shared(small_ints_.at(number), {Kind::kInt, number});
      }
      case Opcode::kInt2:
        return push({Kind::kInt, take<uint16_t>()});
      case Opcode::kInt4:
        return push({Kind::kInt, take<int32_t>()});
      case Opcode::kLong1:
        return push_long(take_counted<uint8_t>());
      case Opcode::kLong4:
        return push_long(take_counted<uint32_t>());
      case Opcode::kIntText:
      case Opcode::kLongText:
        return push_decimal(take_line());
      case Opcode::kFloat:
        return push({Kind::kDouble, 0, std::bit_cast<double>(__builtin_bswap64(take<uint64_t>()))});
      case Opcode::kString1:
      case Opcode::kOldString1:
        return push({.kind = Kind::kString, .text = take_counted<uint8_t>()});
      case Opcode::kString4:
      case Opcode::kOldString4:
        return push({.kind = Kind::kString, .text = take_counted<uint32_t>()});
      case Opcode::kString8:
        return push({.kind = Kind::kString, .text = take_counted<uint64_t>()});
      case Opcode::kBytes1:
        return push({.kind = Kind::kBytes, .text = take_counted<uint8_t>()});
      case Opcode::kBytes4:
        return push({.kind = Kind::kBytes, .text = take_counted<uint32_t>()});
      case Opcode::kBytes8:
        return push({.kind = Kind::kBytes, .text = take_counted<uint64_t>()});
      case Opcode::kGlobal: {
        const std::string_view module = take_line();
        return push_global(module, take_line());
      }
      default:
        return false;
    }
  }

  // Sets and bytearrays get the form that they have in protocol 2.
  bool push_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::kEmptyList:
        return push({Kind::kList});
      case Opcode::kEmptyDict:
        return push({Kind::kDict});
      case Opcode::kEmptyTuple:
        return push_shared(empty_tuple_, {Kind::kTuple});
      case Opcode::kTuple1:
        return push({.kind = Kind::kTuple, .parts = pop(1)});
      case Opcode::kTuple2:
        return push({.kind = Kind::kTuple, .parts = pop(2)});
      case Opcode::kTuple3:
        return push({.kind = Kind::kTuple, .parts = pop(3)});
      case Opcode::kTuple:
        return push({.kind = Kind::kTuple, .parts = pop_marked()});
      case Opcode::kEmptySet:
        return push_builtin("set", {Kind::kList});
      case Opcode::kFrozenSet:
        return push_builtin("frozenset", {.kind = Kind::kList, .parts = pop_marked()});
      case Opcode::kByteArray:
        return push_builtin("bytearray", {.kind = Kind::kBytes, .text = take_counted<uint64_t>()});
      default:
        return false;
    }
  }

  void combine(Opcode opcode) {
    switch (opcode) {
      case Opcode::kProtocol:
        return static_cast<void>(take<uint8_t>());
      case Opcode::kFrame:
        return static_cast<void>(take<uint64_t>());
      case Opcode::kMark:
        return marks_.push_back(stack_.size());
      case Opcode::kPop:
        return static_cast<void>(pop(1));
      case Opcode::kPopMarked:
        return static_cast<void>(pop_marked());
      case Opcode::kAppend:
        return extend(Kind::kList, pop(1));
      case Opcode::kAppends:
      case Opcode::kAddToSet:
        return extend(Kind::kList, pop_marked());
      case Opcode::kSetItem:
        return extend(Kind::kDict, pop(2));
      case Opcode::kSetItems:
        return extend(Kind::kDict, pop_marked());
      case Opcode::kBuild:
        return build(pop(1)[0]);
      case Opcode::kPut1:
        return remember(take<uint8_t>());
      case Opcode::kPut4:
        return remember(take<uint32_t>());
      case Opcode::kMemoize:
        return remember(memo_.size());
      case Opcode::kGet1:
        return recall(take<uint8_t>());
      case Opcode::kGet4:
        return recall(take<uint32_t>());
      case Opcode::kStackGlobal: {
        const Parts names = pop(2);
        push_global(names[0]->as(Kind::kString).text, names[1]->as(Kind::kString).text);
        return;
      }
      case Opcode::kNewObjectWithKeywords:
        pop(1);
        [[fallthrough]];
      case Opcode::kReduce:
      case Opcode::kNewObject: {
        const Parts both = pop(2);
        return call(*both[0], both[1]->as(Kind::kTuple));
      }
      case Opcode::kOldObject:
        return call_marked(pop_marked());
      case Opcode::kPersistentId:
        return refer(*pop(1)[0]);
      default:
        throw CorruptionError(
            formatted("its pickle has the unknown opcode {}", static_cast<int>(opcode)));
    }
  }

  std::string_view take_text(size_t size) {
    if (size > rest_.size()) throw Pickle::CutShort();
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <typename Number>
  Number take() {
    return read_fixed<Number>(take_text(sizeof(Number)), 0);
  }

  template <typename Count>
  std::string_view take_counted() {
    return take_text(take<Count>());
  }

  std::string_view take_line() {
    const std::string_view line = take_text(rest_.find('\n'));
    take_text(1);
    return line;
  }

  Item* add(Item item) { return &items_.emplace_back(std::move(item)); }

  bool push(Item item) {
    stack_.push_back(add(std::move(item)));
    return true;
  }

  // The commonest constants count only once against the limit.
  bool push_shared(Item*& known, Item item) {
    if (known == nullptr) known = add(std::move(item));
    stack_.push_back(known);
    return true;
  }

  bool push_bool(bool flag) { return push_shared(flag ? true_ : false_, {Kind::kBool, flag}); }

  bool push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({.kind = Kind::kLongInt, .text = bytes});
    int64_t number = !bytes.empty() && static_cast<int8_t>(bytes.back()) < 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&number));
    return push({Kind::kInt, number});
  }

  bool push_decimal(std::string_view digits) {
    if (digits == "00" || digits == "01") return push_bool(digits == "01");
    const std::optional<int64_t> number = parse_int(digits.substr(0, digits.find('L')));
    if (!number) throw UnsupportedError("it has a long integer in pickle's protocol 1");
    return push({Kind::kInt, *number});
  }

  bool push_global(std::string_view module, std::string_view name) {
    if (module == "__builtin__") module = "builtins";
    return push({.kind = Kind::kGlobal, .text = name, .module = module});
  }

  bool push_builtin(std::string_view name, Item contents) {
    const Item* arguments = add({.kind = Kind::kTuple, .parts = {add(std::move(contents))}});
    return push(
        {.kind = Kind::kObject, .text = name, .module = "builtins", .arguments = arguments});
  }

  void push_again(const Item& item) {
    stack_.push_back(const_cast<Item*>(&item));  // NOLINT(*-const-cast): all items are its own.
  }

  Item& top() {
    expect_in_pickle(!stack_.empty());
    return *stack_.back();
  }

  Parts pop(size_t count) {
    expect_in_pickle(count <= stack_.size() - (marks_.empty() ? 0 : marks_.back()));
    Parts popped(stack_.end() - count, stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  Parts pop_marked() {
    expect_in_pickle(!marks_.empty());
    const size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Kind kind, const Parts& parts) {
    Item& item = top();
    expect_in_pickle((item.kind == kind || item.kind == Kind::kObject) &&
                     (kind != Kind::kDict || parts.size() % 2 == 0));
    item.parts.insert(item.parts.end(), parts.begin(), parts.end());
  }

  void build(const Item* state) {
    expect_in_pickle(top().kind == Kind::kObject);
    top().state = state;
  }

  void remember(size_t place) {
    if (memo_.size() > kMaxVertices)
      throw UnsupportedError(formatted("it holds more than {} things", kMaxVertices));
    memo_[place] = &top();
  }

  void recall(size_t place) {
    const auto found = memo_.find(place);
    expect_in_pickle(found != memo_.end());
    stack_.push_back(found->second);
  }

  void call(const Item& function, const Item& arguments) {
    expect_in_pickle(function.kind == Kind::kGlobal || function.kind == Kind::kObject);
    // These functions only say what type a list or a dict has.
    if (function.module == "torch.jit._pickle" &&
        (function.text == "restore_type_tag" || function.text.ends_with("list")))
      return push_again(arguments.part(0));
    // Before protocol 2, this makes an object of the class that it is given.
    const bool is_indirect = function.text == "_reconstructor" && function.module == "copy_reg";
    const Item& maker = is_indirect ? arguments.part(0) : function;
    // The result of calling an object is never taken for an object of its class.
    push({.kind = Kind::kObject,
          .text = maker.text,
          .module = maker.kind == Kind::kGlobal ? maker.module : "the result of a call",
          .arguments = &arguments});
  }

  void call_marked(const Parts& parts) {
    expect_in_pickle(!parts.empty());
    call(*parts[0], *add({.kind = Kind::kTuple, .parts = {parts.begin() + 1, parts.end()}}));
  }

  // Before PyTorch 1.6, the class of a module came with its source code.
  void refer(const Item& identity) {
    if (identity.as(Kind::kTuple).part(0).text == "module") return push_again(identity.part(1));
    push({.kind = Kind::kStorage, .parts = {&identity}});
  }

  std::string_view rest_;
  std::deque<Item>& items_;
  std::vector<Item*> stack_;
  std::vector<size_t> marks_;  // Nothing below the last is popped.
  std::map<size_t, Item*> memo_;
  size_t steps_ = 0;
  Item* none_ = nullptr;
  Item* true_ = nullptr;
  Item* false_ = nullptr;
  Item* empty_tuple_ = nullptr;
  std::array<Item*, 256> small_ints_{};
};

// Protocol 2 writes each byte as the character of its number.
std::string latin1_of(std::string_view utf8) {
  std::string bytes;
  bytes.reserve(utf8.size());
  for (size_t i = 0; i < utf8.size(); ++i) {
    const auto lead = static_cast<uint8_t>(utf8[i]);
    const bool is_pair = lead >= 0x80 && i + 1 < utf8.size();
    bytes +=
        static_cast<char>(is_pair ? lead << 6U | (static_cast<uint8_t>(utf8[++i]) & 63U) : lead);
  }
  return bytes;
}

}  // namespace

bool Item::is_a(std::string_view name) const {
  return kind == Kind::kObject && name.size() == module.size() + 1 + text.size() &&
         name.starts_with(module) && name[module.size()] == '.' && name.ends_with(text);
}

bool Item::is_mapping() const {
  return kind == Kind::kDict || is_a("collections.OrderedDict") || is_a("collections.Counter") ||
         is_a("collections.defaultdict");
}

const Item* Item::find(std::string_view name) const {
  const Item* dict = kind == Kind::kObject ? state : this;
  if (dict == nullptr || dict->kind != Kind::kDict) return nullptr;
  for (size_t i = 0; i < dict->parts.size(); i += 2) {
    const Item& key = *dict->parts[i];
    if (key.kind == Kind::kString && key.text == name) return dict->parts[i + 1];
  }
  return nullptr;
}

const Item& Item::as(Kind expected) const {
  expect_in_pickle(kind == expected);
  return *this;
}

const Item& Item::part(size_t index) const {
  expect_in_pickle(index < parts.size());
  return *parts[index];
}

const Item& Item::built_state() const {
  expect_in_pickle(state != nullptr);
  return *state;
}

std::vector<const Item*> Item::entries() const {
  expect_in_pickle(is_mapping() && parts.size() % 2 == 0);
  const bool has_given = kind == Kind::kObject && !arguments->parts.empty();
  if (has_given && argument(0).kind == Kind::kDict) return argument(0).parts;
  if (!has_given || argument(0).kind != Kind::kList) return parts;
  std::vector<const Item*> flat;  // Python 2 lists the pairs of an OrderedDict.
  for (const Item* pair : argument(0).parts)
    flat.insert(flat.end(), {&pair->part(0), &pair->part(1)});
  return flat;
}

Item::Attributes Item::attributes() const {
  const Item& dict = as(Kind::kObject).built_state().as(Kind::kDict);
  Attributes all;
  for (size_t i = 0; i < dict.parts.size(); i += 2)
    all.emplace_back(dict.part(i).as(Kind::kString).text, &dict.part(i + 1));
  return all;
}

const Item& Item::attribute(std::string_view name) const {
  const Item* found = find(name);
  if (found == nullptr) throw CorruptionError("its pickle lacks the attribute " + quote(name));
  return *found;
}

std::optional<std::string> Item::bytes() const {
  const bool is_wrapped = is_a("builtins.bytes") || is_a("builtins.bytearray");
  if (is_wrapped && arguments->parts.empty()) return "";
  const Item& inner = is_wrapped ? argument(0) : *this;
  if (inner.kind == Kind::kBytes) return std::string(inner.text);
  if (inner.kind == Kind::kString)  // From Python 2.
    return is_wrapped ? latin1_of(inner.text) : std::string(inner.text);
  if (!inner.is_a("_codecs.encode") || inner.argument(1).text != "latin1") return std::nullopt;
  return latin1_of(inner.argument(0).as(Kind::kString).text);
}

std::vector<int64_t> Item::sizes() const {
  const Item& tuple = (is_a("torch.Size") ? argument(0) : *this).as(Kind::kTuple);
  if (tuple.parts.size() > kMaxTensorRank)
    throw UnsupportedError(formatted("it has a tensor of more than {} axes", kMaxTensorRank));
  std::vector<int64_t> all;
  for (const Item* size : tuple.parts) all.push_back(size->as(Kind::kInt).number);
  return all;
}

Pickle::Pickle(std::string bytes) : bytes_(std::move(bytes)) {
  PickleMachine machine(bytes_, items_);
  root_ = machine.run();
  size_ = bytes_.size() - machine.bytes_left();
}

}  // namespace torchcairn::archives
