#include "cli/tree.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/text.h"
#include "cli/terminal.h"
#include "graph/keys.h"

namespace torchcairn::cli {
namespace {

constexpr size_t kMostLines = 200;
constexpr size_t kMostSiblings = 40;
constexpr size_t kLongestText = 56;
// Further dots stay in the name, which bounds the recursion.
constexpr size_t kMostLevels = 256;

struct Amount {
  uint64_t tensors = 0;
  uint64_t bytes = 0;

  void add(const Amount& other, size_t times = 1) {
    tensors += other.tensors * times;
    bytes += other.bytes * times;
  }
};

struct Branch {
  std::string_view name{};
  size_t level = 0;
  std::string content{};  // Of the vertex with this key, if there is one.
  std::string note{};
  bool is_leaf = false;
  Amount amount{};  // With all below it. A tied tensor counts at its first key.
  std::vector<size_t> children{};
  size_t structure = 0;  // The same for branches that differ only in their own names.
};

// Siblings that are shown as one.
using Fold = std::vector<size_t>;

std::optional<int64_t> index_named(std::string_view name) {
  const std::optional<int64_t> number = parse_int(name);
  return number && *number >= 0 && std::to_string(*number) == name ? number : std::nullopt;
}

// "0..3,7".
std::string ranges_text(std::vector<int64_t> numbers) {
  std::ranges::sort(numbers);
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] - 1 == numbers[last]) ++last;
    ranges.push_back(std::to_string(numbers[first]));
    if (last > first) ranges.back() += formatted("..{}", numbers[last]);
  }
  if (ranges.size() <= 4) return join(ranges, ",");
  return formatted("{},...,{}", join(std::span(ranges).first(3), ","), ranges.back());
}

class Tree {
 public:
  Tree(const Graph& graph, bool all) : graph_(graph), all_(all), keys_(graph) {
    std::vector<size_t> branch_of(entries_.size());
    for (EntryId id = 0; id < entries_.size(); ++id) {
      const KeyEntry& entry = entries_[id];
      if (id > 0) branch_of[id] = descend(branch_of[entry.parent], entry.edge->name);
      describe(branches_[branch_of[id]], id);
    }
    sum_up();
  }

  std::string to_string(std::optional<size_t> depth) {
    const bool fit = !depth && !all_;
    lay_out(depth.value_or(fit ? 1 : SIZE_MAX));
    while (fit && too_deep_) {
      lay_out(depth_ + 1);
      if (rows_.size() <= kMostLines) continue;
      lay_out(depth_ - 1);
      break;
    }
    Table table("llrl");
    for (auto& row : rows_) table.add(std::move(row));
    if (!too_deep_ && !too_wide_) return table.to_string();
    return table.to_string() + "\nSee more with --select KEY, --depth N or --all.\n";
  }

 private:
  size_t descend(size_t at, std::string_view path) {
    for (size_t dot = 0; dot != std::string_view::npos; path.remove_prefix(dot + 1)) {
      dot = branches_[at].level < kMostLevels ? path.find('.') : std::string_view::npos;
      const std::string_view name = path.substr(0, dot);
      const auto [found, is_new] = by_name_.emplace(std::pair(at, name), branches_.size());
      if (is_new) {
        branches_[at].children.push_back(branches_.size());
        branches_.push_back({.name = name, .level = branches_[at].level + 1});
      }
      at = found->second;
    }
    return at;
  }

  void describe(Branch& branch, EntryId id) const {
    const KeyEntry& entry = entries_[id];
    const Vertex& vertex = graph_.vertices[entry.vertex];
    if (branch.is_leaf) return;
    branch.is_leaf = vertex.is_leaf();
    if (vertex.kind == VertexKind::kValue) {
      branch.content = "= " + vertex.value.to_string();
    } else if (vertex.kind == VertexKind::kTensor) {
      const TensorSpec& spec = graph_.tensors[vertex.tensor];
      const std::string_view first = keys_.key_of(vertex.tensor);
      branch.content = tensor_text(spec);
      branch.note = first == entry.key ? spec.layout : formatted("tied to {}", first);
      if (first == entry.key) branch.amount = {1, spec.stored_bytes()};
    } else {
      branch.content = container_text(vertex);
      if (entry.expansion != id) branch.note = "same as " + key_text(entries_[entry.expansion].key);
    }
  }

  // Goes backwards, so that children are summed up before their parents.
  void sum_up() {
    std::unordered_map<std::string, size_t> structures;
    for (Branch& branch : std::views::reverse(branches_)) {
      std::string structure =
          formatted("{} {}{}\n", branch.content.size(), branch.content, branch.note);
      for (const size_t id : branch.children) {
        const Branch& child = branches_[id];
        branch.amount.add(child.amount);
        structure += formatted("{} {} {}", child.structure, child.name.size(), child.name);
      }
      branch.structure = structures.emplace(std::move(structure), structures.size()).first->second;
    }
  }

  std::vector<Fold> folds_of(const Branch& parent) const {
    std::vector<Fold> folds;
    std::unordered_map<size_t, size_t> by_structure;
    for (const size_t id : parent.children) {
      size_t at = folds.size();
      if (!all_ && index_named(branches_[id].name)) {
        at = by_structure.emplace(branches_[id].structure, at).first->second;
      }
      if (at == folds.size()) folds.emplace_back();
      folds[at].push_back(id);
    }
    return folds;
  }

  void lay_out(size_t depth) {
    depth_ = depth;
    too_deep_ = too_wide_ = false;
    rows_.clear();
    if (branches_[0].is_leaf) add_row("(the state)", branches_[0], 1);
    add_children(branches_[0], 0);
  }

  void add_children(const Branch& parent, size_t level) {
    const std::string indent(2 * level, ' ');
    const std::vector<Fold> folds = folds_of(parent);
    const size_t shown = all_ || folds.size() <= kMostSiblings ? folds.size() : kMostSiblings / 2;
    for (const Fold& fold : std::span(folds).first(shown)) add_fold(fold, indent, level);
    if (shown == folds.size()) return;
    too_wide_ = true;
    Amount rest;
    size_t count = 0;
    for (const Fold& fold : std::span(folds).subspan(shown)) {
      rest.add(branches_[fold[0]].amount, fold.size());
      count += fold.size();
    }
    add_row(formatted("{}... {} more", indent, count_text(count, "")), {.amount = rest}, 1);
  }

  void add_fold(const Fold& fold, const std::string& indent, size_t level) {
    const Branch* branch = &branches_[fold[0]];
    std::string name = branch->name.empty() ? "''" : std::string(branch->name);
    if (fold.size() > 1) {
      std::vector<int64_t> numbers;
      for (const size_t id : fold) numbers.push_back(index_named(branches_[id].name).value_or(0));
      name = formatted("{{{}}}", ranges_text(std::move(numbers)));
    }
    // A segment with no content and a single child shares that child's line.
    while (branch->content.empty() && branch->children.size() == 1) {
      branch = &branches_[branch->children[0]];
      name += formatted(".{}", branch->name);
    }
    add_row(indent + shown_text(name), *branch, fold.size());
    if (branch->children.empty()) return;
    if (level + 1 < depth_) {
      add_children(*branch, level + 1);
    } else {
      too_deep_ = true;
      rows_.back()[0] += " ...";
    }
  }

  void add_row(std::string name, const Branch& branch, size_t times) {
    std::vector<std::string> content;
    if (!branch.content.empty()) content.push_back(shown_text(branch.content));
    const bool has_tensors = branch.amount.tensors > 0;
    if (has_tensors && !branch.is_leaf) {
      content.push_back(count_text(branch.amount.tensors, "tensor"));
    }
    std::vector<std::string> notes;
    if (times > 1) notes.push_back("each of " + count_text(times, ""));
    if (!branch.note.empty()) notes.push_back(branch.note);
    rows_.push_back({std::move(name), join(content, ", "),
                     has_tensors ? size_text(branch.amount.bytes) : "", join(notes, ", ")});
  }

  std::string shown_text(const std::string& text) const {
    return all_ ? text : shortened(text, kLongestText);
  }

  const Graph& graph_;
  bool all_;
  KeyIndex keys_;
  const std::vector<KeyEntry>& entries_ = keys_.entries();
  std::vector<Branch> branches_ = {Branch()};
  std::map<std::pair<size_t, std::string_view>, size_t> by_name_;

  // The last layout.
  size_t depth_ = 0;
  bool too_deep_ = false;
  bool too_wide_ = false;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace

std::string tree_text(const Graph& graph, std::optional<size_t> depth, bool all) {
  return Tree(graph, all).to_string(depth);
}

std::string tensor_text(const TensorSpec& spec) {
  if (spec.stored_dtype == spec.dtype) return spec.to_string();
  return formatted("{} stored as {}", spec.to_string(), dtype_name(spec.stored_dtype));
}

std::string container_text(const Vertex& vertex) {
  if (vertex.type_name.empty() || vertex.type_name == kFlatType) {
    return std::string(kind_name(vertex.kind));
  }
  return vertex.type_name.substr(vertex.type_name.rfind('.') + 1);
}

}  // namespace torchcairn::cli
