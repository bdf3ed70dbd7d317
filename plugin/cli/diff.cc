#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/dtype.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/compare.h"
#include "cli/input.h"
#include "cli/json.h"
#include "cli/progress.h"
#include "cli/terminal.h"
#include "cli/tree.h"
#include "graph/keys.h"
#include "layout/box.h"

namespace torchcairn::cli {
namespace {

// A tensor or a value. Containers do not count, so a module equals its state dict.
struct Leaf {
  const Node* node = nullptr;
  const TensorSpec* spec = nullptr;

  std::string to_string() const {
    if (node == nullptr) return "";
    return spec == nullptr ? shortened(node->value.to_string(), 40) : tensor_text(*spec);
  }

  Json to_json() const {
    if (node == nullptr) return nullptr;
    if (spec == nullptr) return {{"value", json_of(node->value)}};
    return {{"dtype", dtype_name(spec->dtype)}, {"shape", spec->shape}};
  }
};

struct Comparison {
  Leaf a;
  Leaf b;
  std::optional<Difference> difference;  // If both hold numbers that can be compared.

  bool has_distance() const {
    return difference && difference->count > 0 && (a.spec == nullptr || !is_opaque(a.spec->dtype));
  }

  // The index of the element that differs most.
  Shape index() const {
    Shape index = a.spec == nullptr ? Shape() : a.spec->shape;
    int64_t rest = difference->at;
    for (int64_t& size : std::views::reverse(index)) rest /= std::exchange(size, rest % size);
    return index;
  }

  Json to_json(const std::string& key) const {
    return {{"key", key},
            {"a", a.to_json()},
            {"b", b.to_json()},
            {"differing", difference ? Json(difference->count) : Json()},
            {"largest_difference", has_distance() ? json_of(difference->largest) : Json()},
            {"at", has_distance() ? Json(index()) : Json()}};
  }
};

std::map<std::string, std::string> parse_renames(const std::vector<std::string>& rules) {
  std::map<std::string, std::string> parsed;
  for (const std::string& rule : rules) {
    const size_t equals = rule.find('=');
    if (equals == std::string::npos) {
      throw InvalidArgumentError(formatted("--rename takes OLD=NEW, not {}", quote(rule)));
    }
    parsed[rule.substr(0, equals)] = rule.substr(equals + 1);
  }
  return parsed;
}

class Diff {
 public:
  Diff(Source& a, Source& b, const DiffOptions& options, const Common& common)
      : a_(a), b_(b), tolerance_(options.tolerance) {
    const Selection selection(common.select);
    const Renames renames(parse_renames(options.renames));
    collect(a.graph(), selection, renames, &Comparison::a);
    collect(b.graph(), renames.apply(selection), {}, &Comparison::b);
    for (const std::string& prefix : selection.prefixes()) check_selects(renames, prefix);
    compare_leaves(common.io);
    same_count_ = std::erase_if(keys_, [&](const auto& key) { return is_same(key.second); });
    if (common.select.empty()) compare_assets();
  }

  bool is_empty() const { return keys_.empty() && assets_.empty(); }

  Json to_json() const {
    std::array<Json::array_t, 3> lists;
    for (const auto& [key, change] : keys_)
      lists.at(kind_of(change)).push_back(change.to_json(key));
    Json::object_t assets;
    for (const auto& [name, kind] : assets_) assets.emplace_back(name, kWords.at(kind));
    const auto* top = largest();
    return {
        {"equal", is_empty()},
        {"same", same_count_},
        {"largest_difference", top == nullptr ? Json() : json_of(top->second.difference->largest)},
        {"largest_key", top == nullptr ? Json() : Json(top->first)},
        {"added", std::move(lists[kAdded])},
        {"removed", std::move(lists[kRemoved])},
        {"changed", std::move(lists[kChanged])},
        {"assets", std::move(assets)}};
  }

  std::string to_string() const {
    if (is_empty()) return formatted("No differences in {}\n", count_text(same_count_, "key"));
    Table table("lll");
    std::array<size_t, 3> counts{};
    for (const auto& [key, change] : keys_) {
      const Kind kind = kind_of(change);
      ++counts.at(kind);
      std::string contents = change.a.to_string();
      if (const std::string after = change.b.to_string(); after != contents)
        contents += kind == kChanged ? " -> " + after : after;
      table.add({formatted("{} {}", kSigns.at(kind), key), contents, elements_text(change)});
    }
    for (const auto& [name, kind] : assets_) {
      ++counts.at(kind);
      table.add({formatted("{} {}", kSigns.at(kind), name), "asset"});
    }
    std::string text = table.to_string();
    for (const Kind kind : {kAdded, kRemoved, kChanged}) {
      text += formatted("{} {}, ", count_text(counts.at(kind), ""), kWords.at(kind));
    }
    text += formatted("{} the same", count_text(same_count_, ""));
    if (const auto* top = largest()) {
      text += formatted(". The largest difference is {:.6g}, in {}",
                        top->second.difference->largest, key_text(top->first));
    }
    return text + "\n";
  }

 private:
  using Keys = std::map<std::string, Comparison>;
  enum Kind : uint8_t { kAdded, kRemoved, kChanged };
  static constexpr std::array<std::string_view, 3> kWords = {"added", "removed", "changed"};
  static constexpr std::array<char, 3> kSigns = {'+', '-', '~'};

  static Kind kind_of(const Comparison& change) {
    if (change.a.node == nullptr) return kAdded;
    return change.b.node == nullptr ? kRemoved : kChanged;
  }

  static std::string elements_text(const Comparison& change) {
    if (!change.difference || change.a.spec == nullptr) return "";
    if (change.difference->count == 0) return "same values";
    std::string text = formatted("{} of {} differ", count_text(change.difference->count, ""),
                                 count_text(volume(change.a.spec->shape), ""));
    if (!change.has_distance()) return text;
    return formatted("{}, by up to {:.6g} at {}", text, change.difference->largest,
                     shape_text(change.index()));
  }

  void collect(const Graph& graph, const Selection& selection, const Renames& renames,
               Leaf Comparison::* side) {
    for (const KeyEntry& entry : walk_keys(graph)) {
      const Node& node = graph.nodes[entry.node];
      if (!node.is_leaf() || selection.of(entry.key) != Selected::kWholly) continue;
      const std::string key = renames.apply(entry.key);
      Leaf& leaf = keys_[key].*side;
      if (leaf.node != nullptr &&
          !same_leaf(graph, entry.node, static_cast<NodeId>(leaf.node - graph.nodes.data()))) {
        throw InvalidArgumentError(formatted(
            "two different things would have the key {}. Use --select to choose one", quote(key)));
      }
      leaf = {&node, node.kind == NodeKind::kTensor ? &graph.tensors[node.tensor] : nullptr};
    }
  }

  // A misspelt key must not pass for "no differences".
  void check_selects(const Renames& renames, const std::string& prefix) const {
    const Selection selection = renames.apply(Selection({prefix}));
    const auto is_selected = [&](const auto& key) {
      return selection.of(key.first) == Selected::kWholly;
    };
    if (std::ranges::none_of(keys_, is_selected)) {
      throw NotFoundError(
          formatted("neither checkpoint has anything under {}. Keys are selected by whole segments",
                    quote(prefix)));
    }
  }

  void compare_leaves(const IoOptions& io) {
    // Tied tensors are read once, and all in the order that they were saved in.
    std::map<std::pair<TensorId, TensorId>, std::vector<Keys::value_type*>> users;
    for (auto& key : keys_) {
      auto& [a, b, difference] = key.second;
      if (a.node == nullptr || b.node == nullptr) continue;
      if (a.spec == nullptr && b.spec == nullptr) {
        difference = compare_values(a.node->value, b.node->value, tolerance_);
      } else if (a.spec != nullptr && b.spec != nullptr && are_comparable(*a.spec, *b.spec)) {
        users[{a.node->tensor, b.node->tensor}].push_back(&key);
      }
    }
    std::vector<TensorPair> pairs;
    uint64_t bytes = 0;
    for (const auto& [tensors, keys] : users) {
      pairs.push_back({tensors.first, tensors.second, keys[0]->first});
      bytes += keys[0]->second.a.spec->stored_bytes() + keys[0]->second.b.spec->stored_bytes();
    }
    ProgressBar bar("comparing", bytes);
    compare_tensors(a_, b_, pairs, tolerance_, bar.follow(io));
    for (const TensorPair& pair : pairs) {
      for (auto* key : users[{pair.first, pair.second}]) key->second.difference = pair.difference;
    }
  }

  bool is_same(const Comparison& comparison) const {
    const auto& [a, b, difference] = comparison;
    if (a.node == nullptr || b.node == nullptr) return false;
    if (a.spec == nullptr && b.spec == nullptr && a.node->value == b.node->value) return true;
    if (!difference || difference->count > 0) return false;
    return !tolerance_.is_exact() || (a.spec != nullptr && a.spec->dtype == b.spec->dtype);
  }

  void compare_assets() {
    std::map<std::string, AssetFile> before;
    for (const AssetFile& asset : a_.assets()) {
      before[asset.name] = asset;
      assets_[asset.name] = kRemoved;
    }
    for (const AssetFile& asset : b_.assets()) {
      const auto old = before.find(asset.name);
      assets_[asset.name] = old == before.end() ? kAdded : kChanged;
      if (old == before.end() || old->second.size != asset.size) continue;
      const bool has_hashes = !asset.hash.empty() && !old->second.hash.empty();
      if (has_hashes ? asset.hash == old->second.hash
                     : a_.read_asset(old->second) == b_.read_asset(asset)) {
        assets_.erase(asset.name);
      }
    }
  }

  // The key with the largest difference. Only tensors count, or a step counter would always win.
  const Keys::value_type* largest() const {
    Difference all;
    std::vector<const Keys::value_type*> tensors;
    for (const auto& key : keys_) {
      if (!key.second.has_distance() || key.second.a.spec == nullptr) continue;
      all.add({1, key.second.difference->largest, std::ssize(tensors)});
      tensors.push_back(&key);
    }
    return tensors.empty() ? nullptr : tensors[all.at];
  }

  Source& a_;
  Source& b_;
  Tolerance tolerance_;
  Keys keys_;  // Only those that differ, once the constructor is done.
  std::map<std::string, Kind> assets_;
  size_t same_count_ = 0;
};

}  // namespace

ExitCode diff(const DiffOptions& options, const Common& common) {
  if (!(options.tolerance.absolute >= 0 && options.tolerance.relative >= 0)) {
    throw InvalidArgumentError("--atol and --rtol must be 0 or more");
  }
  // A live run may prune either meanwhile.
  const Input a(options.first, common.io);
  a.source().hold();
  const Input b(options.second, common.io);
  b.source().hold();
  const Diff result(a.source(), b.source(), options, common);
  if (common.json) {
    print_json(result.to_json());
  } else {
    print(result.to_string());
  }
  return result.is_empty() ? ExitCode::kSuccess : ExitCode::kDifferent;
}

}  // namespace torchcairn::cli
