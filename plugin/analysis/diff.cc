#include "analysis/diff.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/dtype.h"
#include "base/text.h"
#include "format/hash.h"
#include "interop/safetensors/safetensors.h"
#include "torchcairn/errors.h"

namespace torchcairn {
namespace {

std::string hash_of_asset(Source& source, const AssetFile& asset) {
  if (asset.size == 0) return "";
  std::string hash = asset.hash;
  if (!hash.empty()) return hash;
  ChunkHasher hasher(asset.size, asset.size, hash);
  uint64_t size = 0;
  source.stream_asset(asset, [&](std::string_view part) {
    size += part.size();
    if (size <= asset.size) hasher.update(bytes_of(part));
  });
  if (size == asset.size) return hash;
  throw ReplacedError(source.asset_file(asset).quoted() + " changed while it was being read");
}

class DiffMaker {
 public:
  DiffMaker(Source& a, Source& b, const Tolerance& tolerance)
      : a_(a), b_(b), tolerance_(tolerance) {}

  Diff run(const KeyChoice& given, const IoOptions& options) && {
    const KeyChoice choice = given.resolved(a_.graph(), &b_.graph());
    const Selection selection = choice.selection();
    const Renames renames(choice.rename);
    a_.check_readable(selection);
    b_.check_readable(renames.apply(selection));
    collect(a_.graph(), selection, renames, &Comparison::a);
    collect(b_.graph(), renames.apply(selection), {}, &Comparison::b);
    const Selection named(given.functions.select ? std::vector<std::string>() : given.select);
    for (const std::string& prefix : named.prefixes()) {
      // A pattern that has matched is no longer among the prefixes.
      if (std::ranges::binary_search(selection.prefixes(), prefix)) check_selects(renames, prefix);
    }
    compare_leaves(options);
    diff_.same_count =
        std::erase_if(diff_.keys, [&](const auto& key) { return is_same(key.second); });
    if (given.select.empty() && !given.functions.select) compare_assets();
    return std::move(diff_);
  }

 private:
  void collect(const Graph& graph, const Selection& selection, const Renames& renames,
               Comparison::Side Comparison::* side) {
    for (const KeyEntry& entry : walk_keys(graph)) {
      const Vertex& vertex = graph.vertices[entry.vertex];
      if (!vertex.is_leaf() || !selection.takes_leaf(entry.key)) continue;
      const std::string key = renames.apply(entry.key);
      Comparison::Side& leaf = diff_.keys[key].*side;
      if (leaf.vertex != nullptr &&
          !same_leaf(graph, entry.vertex,
                     static_cast<VertexId>(leaf.vertex - graph.vertices.data()))) {
        throw InvalidArgumentError(
            formatted("two different things would have the key {}. Exclude one", quote(key)));
      }
      leaf = {&vertex,
              vertex.kind == VertexKind::kTensor ? &graph.tensors[vertex.tensor] : nullptr};
    }
  }

  // A misspelt key must not pass for "no differences".
  void check_selects(const Renames& renames, const std::string& prefix) const {
    const Selection selection = renames.apply(Selection({prefix}));
    const auto is_selected = [&](const auto& key) { return selection.takes_leaf(key.first); };
    if (std::ranges::none_of(diff_.keys, is_selected)) {
      throw NotFoundError(
          formatted("neither checkpoint has anything under {}. Keys are selected by whole segments",
                    quote(prefix)));
    }
  }

  void compare_leaves(const IoOptions& io) {
    // Tied tensors are read once, and all in the order that they were saved in.
    std::map<std::pair<TensorId, TensorId>, std::vector<Diff::Keys::value_type*>> users;
    for (auto& key : diff_.keys) {
      auto& [a, b, difference] = key.second;
      if (a.vertex == nullptr || b.vertex == nullptr) continue;
      if (a.spec == nullptr && b.spec == nullptr) {
        difference = compare_values(a.vertex->value, b.vertex->value, tolerance_);
      } else if (a.spec != nullptr && b.spec != nullptr && are_comparable(*a.spec, *b.spec)) {
        users[{a.vertex->tensor, b.vertex->tensor}].push_back(&key);
      }
    }
    std::vector<TensorPair> pairs;
    uint64_t bytes = 0;
    for (const auto& [tensors, keys] : users) {
      pairs.push_back({tensors.first, tensors.second, keys[0]->first});
      bytes += keys[0]->second.a.spec->stored_bytes() + keys[0]->second.b.spec->stored_bytes();
    }
    if (io.expect) io.expect(bytes);
    compare_tensors(a_, b_, pairs, tolerance_, io);
    for (const TensorPair& pair : pairs) {
      for (auto* key : users[{pair.first, pair.second}]) key->second.difference = pair.difference;
    }
  }

  bool is_same(const Comparison& comparison) const {
    const auto& [a, b, difference] = comparison;
    if (a.vertex == nullptr || b.vertex == nullptr) return false;
    if (a.spec == nullptr && b.spec == nullptr && a.vertex->value == b.vertex->value) return true;
    if (!difference || difference->count > 0) return false;
    return !tolerance_.is_exact() || (a.spec != nullptr && a.spec->dtype == b.spec->dtype);
  }

  void compare_assets() {
    std::map<std::string, AssetFile> before;
    for (const AssetFile& asset : a_.assets()) {
      before[asset.name] = asset;
      diff_.assets[asset.name] = Change::kRemoved;
    }
    for (const AssetFile& asset : b_.assets()) {
      const auto old = before.find(asset.name);
      diff_.assets[asset.name] = old == before.end() ? Change::kAdded : Change::kChanged;
      if (old == before.end() || old->second.size != asset.size) continue;
      if (hash_of_asset(a_, old->second) == hash_of_asset(b_, asset))
        diff_.assets.erase(asset.name);
    }
  }

  Source& a_;
  Source& b_;
  Tolerance tolerance_;
  Diff diff_;
};

}  // namespace

std::string_view change_name(Change change) {
  return std::array{"added", "removed", "changed"}.at(static_cast<size_t>(change));
}

Change Comparison::change() const {
  if (a.vertex == nullptr) return Change::kAdded;
  return b.vertex == nullptr ? Change::kRemoved : Change::kChanged;
}

bool Comparison::has_distance() const {
  return difference && difference->count > 0 && (a.spec == nullptr || !is_opaque(a.spec->dtype));
}

Shape Comparison::index() const {
  Shape index = a.spec == nullptr ? Shape() : a.spec->shape;
  int64_t rest = difference->at;
  for (int64_t& size : std::views::reverse(index)) rest /= std::exchange(size, rest % size);
  return index;
}

const Diff::Keys::value_type* Diff::largest() const {
  Difference all;
  std::vector<const Keys::value_type*> tensors;
  for (const auto& key : keys) {
    if (!key.second.has_distance() || key.second.a.spec == nullptr) continue;
    all.add({1, key.second.difference->largest, std::ssize(tensors)});
    tensors.push_back(&key);
  }
  return tensors.empty() ? nullptr : tensors[all.at];
}

Diff diff_sources(Source& a, Source& b, const KeyChoice& keys, const Tolerance& tolerance,
                  const IoOptions& options) {
  if (!(tolerance.absolute >= 0 && tolerance.relative >= 0))
    throw InvalidArgumentError("atol and rtol must be 0 or more");
  Workload::plan(options, {});
  return DiffMaker(a, b, tolerance).run(keys, options);
}

bool hold_same_tensors(const Location& a, const Location& b) {
  const auto open = [](const Location& file) { return open_safetensors({file}, {}, {}); };
  try {
    return diff_sources(*open(a), *open(b), {}, {}, {}).is_empty();
  } catch (const FormatError&) {
    return false;
  } catch (const CorruptionError&) {
    return false;
  }
}

}  // namespace torchcairn
