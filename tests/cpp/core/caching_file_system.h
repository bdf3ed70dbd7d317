// Another host's mount of a disk, which caches listings and failed look-ups as sshfs and NFS do.
#pragma once

#include <map>
#include <mutex>

#include "storage/location.h"
#include "torchcairn/errors.h"

namespace torchcairn::test {

class CachingFileSystem final : public FileSystem {
 public:
  // Serves `disk`, such as "model://disk", as "mount://disk" for as long as the result lives.
  static std::shared_ptr<void> mount(const std::string& disk) {
    register_file_system("mount", std::make_shared<CachingFileSystem>(Location::resolve(disk)));
    return {nullptr, [](void*) { register_file_system("mount", nullptr); }};
  }
  explicit CachingFileSystem(Location disk) : disk_(std::move(disk)) {}

  bool may_be_stale(const std::string& /*path*/) override { return true; }
  void forget_listing(const std::string& directory) override {
    const std::scoped_lock lock(mutex_);
    listings_.erase(directory);
  }

  std::optional<FileInfo> stat(const std::string& path) override {
    std::optional<FileInfo> info = disk_.fs().stat(real(path));
    const std::scoped_lock lock(mutex_);
    const auto known = missing_.find(path);
    if (!info) missing_[path] = kLookUpsUntilExpiry;
    return info && known != missing_.end() && known->second-- > 0 ? std::nullopt : info;
  }
  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    if (!stat(path)) throw NotFoundError("cannot open " + path);
    return disk_.fs().open(real(path));
  }
  std::vector<FileInfo> list(const std::string& directory) override {
    std::vector<FileInfo> fresh = disk_.fs().list(real(directory));
    const std::scoped_lock lock(mutex_);
    Listing& cached = listings_[directory];
    if (cached.uses_left-- == 0) cached = {std::move(fresh), kListingsUntilExpiry};
    return cached.entries;
  }

  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode mode) override {
    return disk_.fs().write(changed(path), mode);
  }
  void make_directory(const std::string& path) override {
    disk_.fs().make_directory(changed(path));
  }
  void sync_directory(const std::string& path) override { disk_.fs().sync_directory(real(path)); }
  void rename(const std::string& from, const std::string& to) override {
    disk_.fs().rename(real(from), real(to));
    changed(from), changed(to);
  }
  bool copy(const std::string& from, const std::string& to) override {
    return disk_.fs().copy(real(from), changed(to));
  }
  void remove(const std::string& path) override { disk_.fs().remove(changed(path)); }
  void remove_directory(const std::string& path) override {
    disk_.fs().remove_directory(changed(path));
  }

 private:
  // These stand for time. Only a caller that waits asks so often.
  static constexpr int kLookUpsUntilExpiry = 12;
  static constexpr int kListingsUntilExpiry = 9;

  struct Listing {
    std::vector<FileInfo> entries;
    int uses_left = 0;
  };

  std::string real(const std::string& path) const {
    return disk_.path() + path.substr(std::string_view("mount://disk").size());
  }
  // A host knows of its own changes.
  std::string changed(const std::string& path) {
    const std::scoped_lock lock(mutex_);
    missing_.erase(path);
    listings_.erase(path.substr(0, path.rfind('/')));
    return real(path);
  }

  Location disk_;
  std::mutex mutex_;
  std::map<std::string, Listing> listings_;
  std::map<std::string, int> missing_;
};

}  // namespace torchcairn::test
