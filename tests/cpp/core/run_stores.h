// Where the model keeps its run. The nodes' directories are always on the disk itself.
#pragma once

#include "core/caching_file_system.h"
#include "core/lagging_bucket.h"
#include "format/names.h"

namespace torchcairn::test {

class RunStore {
 public:
  enum class Kind : uint8_t { kDisk, kStaleMounts, kLaggingBucket };
  static constexpr const char* kOnDisk = "model://disk/run";

  RunStore(Kind kind, uint32_t seed) : kind_(kind), bucket_(LaggingBucket::mount(*disk_, seed)) {
    register_file_system("mount", new_host());
  }
  ~RunStore() { register_file_system("mount", nullptr); }
  RunStore(const RunStore&) = delete;
  RunStore& operator=(const RunStore&) = delete;

  FragileFileSystem& disk() const { return *disk_; }
  bool is_bucket() const { return kind_ == Kind::kLaggingBucket; }
  int late_arrivals() const { return bucket_->late_arrivals; }
  // As jobs see it, and without any cache.
  std::string run() const { return kind_ == Kind::kStaleMounts ? "mount://disk/run" : uncached(); }
  std::string uncached() const { return is_bucket() ? "bucket://disk/run" : kOnDisk; }

  // Each life is on another host, whose caches are from some moment of the life before.
  void begin_life() {
    register_file_system("mount", std::exchange(next_host_, new_host()));
    bucket_->start_lagging();
  }
  void end_life() {
    bucket_->stop_lagging();
    // A late manifest brings back a step whose deletion was cut short, as a rival's commit would.
    for (const auto& [path, contents] : disk_->files()) {
      if (!path.ends_with(".dropped")) continue;
      const std::string directory = "bucket" + path.substr(5, path.rfind('/') - 4);
      std::erase_if(bucket_->under_way,
                    [&](const auto& it) { return it.path.starts_with(directory); });
    }
    register_file_system("mount", new_host());
  }
  // As an evaluator and `ls -R` would. Says whether there are any.
  bool fill_next_caches() {
    if (kind_ != Kind::kStaleMounts) return false;
    const Location run(next_host_, "mount://disk/run");
    for (const FileInfo& entry : run.list()) {
      if (!entry.is_directory) continue;
      (run / entry.name).list();
      (run / entry.name / kManifestName).stat();
    }
    (run / "run.pb").stat();
    return true;
  }

  // After damage. One might mend the file, whose step would then appear as a rival's does, or take
  // the other copy of a damaged record.
  void drop_late_requests() { bucket_->under_way.clear(); }
  // A file that arrives after its failed save was cleared up looks like the start of a copy.
  bool explains(const std::string& refusal) const {
    return late_arrivals() > 0 && refusal.find("has no step to resume from") != std::string::npos &&
           refusal.find("has data but no manifest") != std::string::npos;
  }

  // Returns what takes the store back to this moment, as a loss of power leaves it.
  std::function<void()> lose_power(FragileFileSystem::Luck luck) {
    return [this, disk = disk_->after_power_loss(luck), under_way = bucket_->under_way] {
      disk_->become(*disk);
      bucket_->under_way = under_way;
    };
  }

 private:
  static std::shared_ptr<FileSystem> new_host() {
    return std::make_shared<CachingFileSystem>(Location::resolve("model://disk"));
  }

  Kind kind_;
  std::shared_ptr<FragileFileSystem> disk_ = FragileFileSystem::mount("model");
  std::shared_ptr<LaggingBucket> bucket_;
  std::shared_ptr<FileSystem> next_host_ = new_host();
};

}  // namespace torchcairn::test
