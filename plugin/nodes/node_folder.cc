#include "nodes/node_folder.h"

#include "base/log.h"
#include "base/text.h"
#include "format/names.h"
#include "torchcairn/errors.h"

namespace torchcairn {

std::vector<std::string> NodeFolder::list() {
  std::vector<std::string> committed;
  if (!removes_) return committed;
  for (const FileInfo& entry : directory_.list()) {
    if (!entry.is_directory || entry.is_link) continue;
    if ((directory_ / entry.name / kManifestName).stat()) committed.push_back(entry.name);
    const std::scoped_lock lock(mutex_);
    present_.insert(entry.name);
  }
  return committed;
}

void NodeFolder::add(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  present_.insert(name);
  kept_.insert(name);
}

void NodeFolder::drop(const std::string& name) {
  std::unique_lock lock(mutex_);
  kept_.erase(name);
  lock.unlock();
  sweep();
}

void NodeFolder::keep_only(std::set<std::string> names) {
  const std::scoped_lock lock(mutex_);
  kept_ = std::move(names);
}

void NodeFolder::sweep() {
  std::vector<std::string> spare;
  std::unique_lock lock(mutex_);
  std::ranges::copy_if(present_, std::back_inserter(spare), [&](const std::string& name) {
    return !kept_.contains(name) && !held_.contains(name);
  });
  for (const std::string& name : spare) present_.erase(name);
  lock.unlock();
  for (size_t i = 0; removes_ && i < spare.size(); ++i) {
    try {
      directory_.fs().remove((directory_ / spare[i] / kManifestName).path());
      remove_tree(directory_ / spare[i]);
    } catch (const CheckpointError& error) {
      log_warning(formatted("an old step remains on this node: {}", error.message()));
    }
  }
}

void NodeFolder::hold(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  held_.insert(name);
}

void NodeFolder::release(const std::string& name) {
  std::unique_lock lock(mutex_);
  held_.extract(name);
  lock.unlock();
  sweep();
}

}  // namespace torchcairn
