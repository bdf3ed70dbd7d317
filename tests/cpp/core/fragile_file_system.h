// A file system in memory that knows what has been synced, for cutting the power and injecting
// faults. It has no links, though it may have copy().
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <mutex>

#include "torchcairn/errors.h"
#include "torchcairn/file_system.h"

namespace torchcairn::test {

class FragileFileSystem final : public FileSystem {
 public:
  // Which of the unsynced changes to directories reach the disk all the same.
  enum class Luck : uint8_t { kNone, kOnlyTheLast, kAll };

  // Hears of each operation before it happens, and may throw.
  std::function<void(std::string_view operation, const std::string& path)> before = [](auto,
                                                                                       auto&) {};

  // The same, but it may wait without holding up the other operations.
  std::function<void(std::string_view operation, const std::string& path)> delay = [](auto, auto&) {
  };

  bool can_copy = false;

  // Serves "<scheme>://disk" for as long as the result lives.
  static std::shared_ptr<FragileFileSystem> mount(const std::string& scheme,
                                                  const std::shared_ptr<FragileFileSystem>& disk) {
    disk->root_ = scheme + "://disk";
    register_file_system(scheme, disk);
    return {disk.get(), [scheme](auto*) { register_file_system(scheme, nullptr); }};
  }
  static std::shared_ptr<FragileFileSystem> mount(const std::string& scheme) {
    return mount(scheme, std::make_shared<FragileFileSystem>());
  }

  std::shared_ptr<FragileFileSystem> after_power_loss(Luck luck) {
    const std::scoped_lock lock(mutex_);
    Names names = luck == Luck::kAll ? names_ : synced_;
    for (const auto& [name, inode] : luck == Luck::kOnlyTheLast ? last_change_ : Names())
      names[name] = inode;
    auto survivor = std::make_shared<FragileFileSystem>();
    for (const auto& [name, inode] : names) {
      if (!inode || (!parent_of(name).empty() && !survivor->names_.contains(parent_of(name))))
        continue;
      survivor->names_[name] =
          std::make_shared<Inode>(Inode{inode->is_directory, inode->synced, inode->synced});
    }
    survivor->sync_all();
    return survivor;
  }

  // Whoever holds this disk now sees the other's contents.
  void become(const FragileFileSystem& other) {
    const std::scoped_lock lock(mutex_);
    names_ = other.names_;
    sync_all();
  }

  // The contents of all files, by their paths.
  std::map<std::string, std::string> files() {
    const std::scoped_lock lock(mutex_);
    std::map<std::string, std::string> all;
    for (const auto& [name, inode] : names_) {
      if (!inode->is_directory) all[root_ + name] = inode->data;
    }
    return all;
  }

  // As if enough time had passed.
  void sync_all() {
    const std::scoped_lock lock(mutex_);
    synced_ = names_;
    last_change_.clear();
    for (const auto& [name, inode] : names_) inode->synced = inode->data;
  }

  std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(mutex_); }

  // Puts or deletes a file at once and durably, with directories that exist only for what they
  // hold.
  void set_object(const std::string& path, const std::optional<std::string>& contents) {
    const std::scoped_lock lock(mutex_);
    auto inode = contents ? std::make_shared<Inode>(Inode{false, *contents, *contents}) : nullptr;
    for (std::string name = inner(path); !name.empty(); name = parent_of(name)) {
      if (inode) names_[name] = synced_[name] = inode;
      if (!inode && entries_of(name).empty()) names_.erase(name), synced_.erase(name);
      if (inode) inode = std::make_shared<Inode>(Inode{true});
    }
  }

  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    const auto lock = begin("open", path);
    return std::make_unique<File>(*this, path, existing(path));
  }

  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override {
    const auto lock = begin("create", path);
    if (mode == WriteMode::kCreate) create(path, false);
    return std::make_unique<File>(*this, path, existing(path));
  }

  std::optional<FileInfo> stat(const std::string& path) override {
    const auto lock = begin("stat", path);
    if (path == root_) return FileInfo{"disk", true};
    return names_.contains(inner(path)) ? std::optional(info_of(inner(path))) : std::nullopt;
  }

  std::vector<FileInfo> list(const std::string& directory) override {
    const auto lock = begin("list", directory);
    return entries_of(inner(directory));
  }

  void make_directory(const std::string& path) override {
    const auto lock = begin("mkdir", path);
    if (!names_.contains(inner(path))) create(path, true);
  }

  void sync_directory(const std::string& path) override {
    const auto lock = begin("sync directory", path);
    if (path != root_) existing(path);
    const auto is_inside = [&](const auto& entry) { return parent_of(entry.first) == inner(path); };
    std::erase_if(synced_, is_inside);
    std::ranges::copy_if(names_, std::inserter(synced_, synced_.end()), is_inside);
  }

  void rename(const std::string& from, const std::string& to) override {
    const auto lock = begin("rename", from);
    change({{inner(to), existing(from)}, {inner(from), nullptr}});
  }

  bool copy(const std::string& from, const std::string& to) override {
    if (!can_copy) return false;
    const auto lock = begin("copy", from);
    existing(parent_of(to));
    change({{inner(to), existing(from)}});
    return true;
  }

  void remove(const std::string& path) override {
    const auto lock = begin("remove", path);
    change({{inner(path), nullptr}});
  }

  void remove_directory(const std::string& path) override {
    const auto lock = begin("rmdir", path);
    if (entries_of(inner(path)).empty()) change({{inner(path), nullptr}});
  }

 private:
  struct Inode {
    bool is_directory = false;
    std::string data{};
    std::string synced{};
  };
  using Names = std::map<std::string, std::shared_ptr<Inode>>;

  class File final : public ReadableFile, public WritableFile {
   public:
    File(FragileFileSystem& owner, std::string path, std::shared_ptr<Inode> inode)
        : owner_(owner), path_(std::move(path)), inode_(std::move(inode)) {}

    uint64_t size() const override { return inode_->data.size(); }

    uint64_t read(uint64_t offset, std::span<const MutableBytes> parts) const override {
      const auto lock = owner_.begin("read", path_);
      uint64_t at = std::min(offset, size());
      for (const MutableBytes part : parts)
        at += inode_->data.copy(reinterpret_cast<char*>(part.data()), part.size(), at);
      return at - std::min(offset, size());
    }

    void append(std::span<const Bytes> parts) override {
      const auto lock = owner_.begin("write", path_);
      for (const Bytes part : parts)
        inode_->data.append(reinterpret_cast<const char*>(part.data()), part.size());
    }

    void finish() override {
      const auto lock = owner_.begin("sync", path_);
      inode_->synced = inode_->data;
    }

   private:
    FragileFileSystem& owner_;
    std::string path_;
    std::shared_ptr<Inode> inode_;
  };

  std::unique_lock<std::recursive_mutex> begin(std::string_view operation,
                                               const std::string& path) {
    delay(operation, path);
    std::unique_lock lock(mutex_);
    before(operation, path);
    return lock;
  }

  static std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('/')); }
  std::string inner(const std::string& path) const { return path.substr(root_.size()); }

  std::shared_ptr<Inode> existing(const std::string& path) {
    if (!names_.contains(inner(path))) throw NotFoundError("there is no " + path);
    return names_[inner(path)];
  }

  void create(const std::string& path, bool is_directory) {
    if (parent_of(path) != root_) existing(parent_of(path));
    change({{inner(path), std::make_shared<Inode>(Inode{is_directory})}});
  }

  void change(const Names& names) {
    last_change_ = names;
    for (const auto& [name, inode] : names) names_[name] = inode;
    std::erase_if(names_, [](const auto& entry) { return !entry.second; });
  }

  FileInfo info_of(const std::string& name) {
    return {name.substr(name.rfind('/') + 1), names_[name]->is_directory, false,
            names_[name]->data.size()};
  }

  std::vector<FileInfo> entries_of(const std::string& directory) {
    std::vector<FileInfo> entries;
    const std::string prefix = directory + "/";
    for (auto entry = names_.lower_bound(prefix);
         entry != names_.end() && entry->first.starts_with(prefix); ++entry) {
      if (entry->first.rfind('/') == directory.size()) entries.push_back(info_of(entry->first));
    }
    return entries;
  }

  std::recursive_mutex mutex_;
  std::string root_;
  Names names_;
  Names synced_;
  Names last_change_;
};

}  // namespace torchcairn::test
