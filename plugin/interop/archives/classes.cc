#include "interop/archives/classes.h"

#include <algorithm>

#include "base/text.h"
#include "torchcairn/errors.h"

namespace torchcairn::archives {
namespace {

// From `["weight", "bias", ]`, in which nothing is escaped.
void add_listed_names(std::string_view line, ClassOutline& outline) {
  constexpr std::string_view kEnd = "\", ";
  line.remove_prefix(line.find('[') + 1);
  for (size_t end = 0; (end = line.find(kEnd, 1)) != std::string_view::npos;) {
    outline.tensors.emplace(line.substr(1, end - 1));
    line.remove_prefix(end + kEnd.size());
  }
}

// An OutputArchive is a __torch__.Module, with a number in between if that name is taken.
bool is_top_level(std::string_view module) {
  return module == "__torch__" || module.starts_with("__torch__.___torch_mangle_");
}

}  // namespace

bool Classes::is_native(const Item& object) {
  return object.module.starts_with("__torch__.torch.classes.");
}

const ClassOutline& Classes::of(const Item& object) {
  static const ClassOutline native{.packs_itself = true};
  if (is_native(object)) return native;
  auto file = by_module_.find(object.module);
  if (file == by_module_.end())
    file = by_module_.emplace(object.module, read_file(object.module)).first;
  const auto found = file->second.find(object.text);
  if (found == file->second.end())
    throw CorruptionError("its code lacks the class " + quote(object.global_name()));
  return found->second;
}

Classes::Outlines Classes::read_file(std::string_view module) {
  std::string path(module);
  std::ranges::replace(path, '.', '/');
  const std::string code = archive_.read(formatted("code/{}.py", path));

  Outlines outlines;
  ClassOutline* current = nullptr;
  for (size_t start = 0; start < code.size();) {
    const std::string_view rest = std::string_view(code).substr(start);
    const std::string_view line = first_line(rest);
    start += line.size() + 1;
    if (line.starts_with("class ")) {
      const std::string name(line.substr(6, line.find_first_of("(:") - 6));
      current = &outlines[name];
      current->is_module = line.ends_with("(Module):");
      current->is_archive = current->is_module && name == "Module" && is_top_level(module);
    } else if (current == nullptr || line.starts_with("def ")) {
      current = nullptr;
    } else if (line.starts_with("  __parameters__ = [") || line.starts_with("  __buffers__ = [")) {
      add_listed_names(line, *current);
    } else if (line.starts_with("  def ") || line.starts_with("  _is_full_backward_hook :")) {
      current->is_archive = false;
      current->packs_itself |= line.starts_with("  def __getstate__(");
    }
  }
  return outlines;
}

}  // namespace torchcairn::archives
