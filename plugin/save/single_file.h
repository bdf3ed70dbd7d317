#pragma once

#include "save/save_target.h"

namespace torchcairn {

// The target of a save that is one torch.save file and nothing else. No manifest is kept: the file
// has a checksum for each record, and appears by a rename, or on an object store by its upload.
class SingleFile final : public SaveTarget {
 public:
  // `recorder` may be null. It hears only of the commit.
  explicit SingleFile(Location file, std::shared_ptr<StepRecorder> recorder = nullptr)
      : file_(std::move(file)), recorder_(std::move(recorder)) {}
  ~SingleFile() override;
  SingleFile(const SingleFile&) = delete;
  SingleFile& operator=(const SingleFile&) = delete;

  std::string begin() override;
  Location directory_for(const std::string& /*save_id*/) override { return file_.directory(); }
  std::optional<Location> only_file(const std::string& save_id) const override;
  bool commit(Manifest& manifest, int ranks) override;
  void follow_up(GroupOperation /*operation*/) override {}

  // Instead of all those, for a checkpoint that another file holds already.
  void copy_from(const Location& original);

 private:
  void put_in_place();
  void rename_into_place(const Location& draft) const;

  Location file_;
  std::shared_ptr<StepRecorder> recorder_;
  std::optional<Location> draft_;  // On rank 0, until the commit.
};

}  // namespace torchcairn
