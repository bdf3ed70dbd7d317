#include <algorithm>

#include "base/text.h"
#include "interop/archives/classes.h"
#include "interop/archives/optimizer.h"
#include "interop/archives/readers.h"
#include "torchcairn/errors.h"

namespace torchcairn::archives {
namespace {

class ScriptReader {
 public:
  ScriptReader(Contents& contents, Archive& archive)
      : contents_(contents),
        archive_(archive),
        pickle_(archive.read("data.pkl")),
        classes_(archive) {}

  void read() {
    const Item& root = pickle_.root().as(Item::Kind::kObject);
    if (classes_.of(root).packs_itself) {
      throw UnsupportedError(
          formatted("{}. Load it with torch.jit.load or torch::jit::load, and "
                    "save the module with torchcairn",
                    needs_code(root)));
    }
    add(root, {});
    list_other_attributes();
    list_constants();
    const bool is_saved = classes_.of(root).is_archive;
    contents_.producer = is_saved ? "torch::save" : "TorchScript";
    if (!is_saved) contents_.asides["[code]"] = "a checkpoint holds no code";
  }

 private:
  // A module's attribute that is no parameter, buffer or module.
  struct Other {
    Place place;
    const Item* item;
  };

  static std::string needs_code(const Item& object) {
    return formatted("it is a {}, which only its own code can unpack", quote(object.global_name()));
  }

  bool is_module(const Item& item) {
    return item.kind == Item::Kind::kObject && item.module.starts_with("__torch__") &&
           classes_.of(item).is_module;
  }

  VertexId add(const Item& item, const Place& place) {
    if (!is_module(item)) return items_.add(item, place);
    const ClassOutline& outline = classes_.of(item);
    if (outline.packs_itself) return contents_.add_stand_in(needs_code(item));
    if (outline.is_archive && (is_vector(item) || !holds_only_weights(item, place)))
      return add_archive(item, place);
    const VertexId vertex = contents_.add_module(outline.is_archive ? "" : item.global_name());
    add_entries(vertex, place.key, item, place);
    return vertex;
  }

  // A single tensor is written just as a vector of one is.
  static bool is_vector(const Item& archive) {
    size_t count = 0;
    for (const auto& [name, item] : archive.attributes()) {
      if (!is_tensor(*item) || name != std::to_string(count++)) return false;
    }
    return count > 0;
  }

  // Whether the archive could be from torch::nn::Module::save().
  bool holds_only_weights(const Item& archive, const Place& place) {
    return std::ranges::all_of(archive.attributes(), [&](const auto& attribute) {
      const auto& [name, item] = attribute;
      const Place inner = contents_.enter(place, name);
      return is_tensor(*item) ? classes_.of(archive).tensors.contains(name)
                              : is_module(*item) && classes_.of(*item).is_archive &&
                                    holds_only_weights(*item, inner);
    });
  }

  // All of it was written on purpose, so all of it is state.
  VertexId add_archive(const Item& archive, const Place& place) {
    Graph& graph = contents_.graph;
    const Item::Attributes attributes = archive.attributes();
    const bool is_list = is_vector(archive);
    const bool optimizes = is_optimizer(attributes);
    const VertexId vertex =
        optimizes ? add_optimizer(contents_, items_, archive, place)
                  : graph.add({.kind = is_list ? VertexKind::kList : VertexKind::kDict});
    for (const auto& [name, item] : attributes) {
      const Place inner = contents_.enter(place, name);
      if (optimizes && is_optimizer_attribute(name)) continue;
      // A layer without weights has no key in its model's state.
      if (is_module(*item) && classes_.of(*item).is_archive && item->attributes().empty()) continue;
      const VertexId child = add(*item, inner);
      graph.vertices[vertex].children.push_back({std::string(name), child, is_list});
    }
    return vertex;
  }

  // As in a state dict, the tensors of submodules are the entries of the outermost, at `key`.
  void add_entries(VertexId vertex, const std::string& key, const Item& module,
                   const Place& place) {
    for (const auto& [name, item] : module.attributes()) {
      const Place inner = contents_.enter(place, name);
      if (item->kind == Item::Kind::kNone) continue;
      VertexId child = kNoId;
      if (classes_.of(module).tensors.contains(name)) {
        child = items_.add(*item, inner);
        entries_.insert(item);
      } else if (is_module(*item) && !classes_.of(*item).packs_itself) {
        add_entries(vertex, key, *item, inner);
      } else if (is_module(*item) || is_packed(*item, inner)) {
        child = contents_.add_stand_in(needs_code(*item));
      } else if (name != "training" && name != "_is_full_backward_hook") {
        others_.push_back({inner, item});
      }
      if (child != kNoId)
        contents_.graph.link(vertex, std::string(relative_key(inner.key, key)), child);
    }
  }

  // Such as the weights of a quantized layer.
  bool is_packed(const Item& item, const Place& place) {
    return item.kind == Item::Kind::kObject && Classes::is_native(item) &&
           holds_other_tensors(item, place.depth);
  }

  bool holds_other_tensors(const Item& item, size_t depth) {
    if (is_tensor(item)) return !entries_.contains(&item);
    const auto holds_any = [&](const Item* part) {
      return part != nullptr && holds_other_tensors(*part, contents_.enter({"", depth}, "").depth);
    };
    return std::ranges::any_of(item.parts, holds_any) || holds_any(item.state);
  }

  void list_other_attributes() {
    std::vector<std::string> plain;
    for (const auto& [place, item] : others_) {
      if (holds_other_tensors(*item, place.depth)) {
        contents_.passed_over[place.key] = "only parameters and buffers are a module's state";
      } else {
        plain.push_back(quote(place.key));
      }
    }
    if (plain.empty()) return;
    contents_.asides["[attributes]"] =
        "only parameters and buffers are a module's state, and not " + join_first(plain, 100);
  }

  void list_constants() {
    if (archive_.names_after("constants/").empty()) return;
    // Freezing removes this attribute too.
    const auto is_flag = [](const auto& attribute) { return attribute.first == "training"; };
    if (contents_.tiles.empty() && std::ranges::none_of(pickle_.root().attributes(), is_flag)) {
      throw UnsupportedError(
          "it is a frozen module, whose weights have become constants without names. Save the "
          "module before freezing it");
    }
    contents_.passed_over["[constants]"] =
        "tracing or freezing has made these tensors part of the code";
  }

  Contents& contents_;
  Archive& archive_;
  Pickle pickle_;
  Classes classes_;
  ItemReader items_{contents_, archive_, pickle_};
  std::set<const Item*> entries_;  // All parameters and buffers.
  std::vector<Other> others_;
};

}  // namespace

void read_script(Contents& contents, Archive& archive) { ScriptReader(contents, archive).read(); }

}  // namespace torchcairn::archives
