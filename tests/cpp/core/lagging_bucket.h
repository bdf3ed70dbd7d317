// An object store without conditions, whose requests arrive late or twice, and whose replies get
// lost. Its objects lie on a FragileFileSystem, whose hook hears of each request and may fail it.
#pragma once

#include <random>
#include <set>
#include <utility>

#include "core/fragile_file_system.h"
#include "storage/location.h"

namespace torchcairn::test {

class LaggingBucket final : public FileSystem {
 public:
  struct Request {
    std::string path;
    std::optional<std::string> contents;  // Nothing for a deletion.
    int delay = 0;                        // In other requests.
    bool has_failed = false;              // For all that its sender knows.
  };

  // Serves `disk`, which is "model://disk", as "bucket://disk" for as long as the result lives.
  static std::shared_ptr<LaggingBucket> mount(FragileFileSystem& disk, uint32_t seed = 0) {
    const auto bucket = std::make_shared<LaggingBucket>(disk, seed);
    register_file_system("bucket", bucket);
    return {bucket.get(), [](auto*) { register_file_system("bucket", nullptr); }};
  }
  LaggingBucket(FragileFileSystem& disk, uint32_t seed) : disk_(disk), random_(seed) {}

  // Hears of each change once it has been made, under the disk's lock.
  std::function<void(const Request&)> after = [](auto&) {};
  // Under the disk's lock too.
  std::vector<Request> under_way;
  int late_arrivals = 0;

  // From now on, requests lag. Of one directory's puts only one comes twice: the manifest and the
  // data together would be the checkpoint again, as a backup is.
  void start_lagging() {
    const auto lock = disk_.lock();
    is_lagging_ = true;
    repeated_in_.clear();
  }
  // What has failed arrives now at the latest. After that it would be a rival's request.
  void stop_lagging() {
    const auto lock = disk_.lock();
    is_lagging_ = false;
    deliver([](const Request& request) { return request.has_failed; });
  }
  void carry_out(const Request& request) { disk_.set_object(real(request.path), request.contents); }

  FileSystemTraits traits() const override { return {.is_object_store = true, .removal_batch = 3}; }

  std::unique_ptr<ReadableFile> open(const std::string& path) override {
    return pass_time(), disk_.open(real(path));
  }
  std::optional<FileInfo> stat(const std::string& path) override {
    return pass_time(), disk_.stat(real(path));
  }
  std::vector<FileInfo> list(const std::string& directory) override {
    return pass_time(), disk_.list(real(directory));
  }
  std::optional<std::vector<std::string>> files_below(const std::string& directory) override {
    const auto lock = disk_.lock();
    list(directory);
    std::vector<std::string> paths;
    for (const auto& [path, contents] : disk_.files()) {
      if (path.starts_with(real(directory) + "/"))
        paths.push_back(path.substr(real(directory).size() + 1));
    }
    return paths;
  }
  std::unique_ptr<WritableFile> write(const std::string& path, WriteMode /*mode*/) override {
    return std::make_unique<Upload>(*this, path);
  }
  bool copy(const std::string& from, const std::string& to) override {
    if (!disk_.can_copy || !from.starts_with("bucket:")) return false;
    const auto original = open(from);
    send({to, read_range(*original, 0, original->size())});
    return true;
  }
  void remove(const std::string& path) override { send({path, std::nullopt}); }

  void make_directory(const std::string& /*path*/) override {}
  void sync_directory(const std::string& /*path*/) override {}
  void remove_directory(const std::string& /*path*/) override {}
  void rename(const std::string& from, const std::string& /*to*/) override {
    throw StorageError("cannot rename " + from);
  }

 private:
  class Upload final : public WritableFile {
   public:
    Upload(LaggingBucket& bucket, std::string path) : bucket_(bucket), path_(std::move(path)) {}

    void append(std::span<const Bytes> parts) override {
      for (const Bytes part : parts)
        contents_.append(reinterpret_cast<const char*>(part.data()), part.size());
    }
    void finish() override { bucket_.send({path_, contents_}); }

   private:
    LaggingBucket& bucket_;
    std::string path_;
    std::string contents_;
  };

  static std::string real(const std::string& path) {
    return "model" + path.substr(path.find("://"));
  }

  void send(Request request) {
    const auto lock = disk_.lock();
    pass_time();
    request.delay = static_cast<int>(random_() % (random_() % 2 == 0 ? 20 : 300));
    try {
      disk_.before(request.contents ? "put" : "delete", real(request.path));
    } catch (const StorageError&) {
      request.has_failed = true;
      const auto fate = random_() % 3;
      if (fate == 0) carry_out(request);
      if (fate == 1) under_way.push_back(request);
      if (fate < 2) repeated_in_.insert(directory_of(request));
      throw;
    }
    carry_out(request);
    after(request);
    if (is_lagging_ && random_() % 4 == 0 &&
        (!request.contents || repeated_in_.insert(directory_of(request)).second))
      under_way.push_back(request);
  }

  static std::string directory_of(const Request& request) {
    return request.path.substr(0, request.path.rfind('/'));
  }

  void pass_time() {
    const auto lock = disk_.lock();
    if (is_lagging_) deliver([](Request& request) { return request.delay-- <= 0; });
  }

  void deliver(const std::function<bool(Request&)>& is_due) {
    for (Request& request : std::exchange(under_way, {})) {
      if (!is_due(request)) {
        under_way.push_back(request);
        continue;
      }
      carry_out(request);
      ++late_arrivals;
    }
  }

  FragileFileSystem& disk_;
  std::mt19937 random_;
  bool is_lagging_ = false;
  std::set<std::string> repeated_in_;
};

}  // namespace torchcairn::test
