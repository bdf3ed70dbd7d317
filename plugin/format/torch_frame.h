// What a torch.save file has around its tensors: a zip archive whose records are stored whole.
#pragma once

#include "format/summary.h"
#include "storage/location.h"

namespace torchcairn {

// Gives the bytes between the records, in order, so that the file is written in one pass.
class TorchFrame {
 public:
  // Up to the first tensor's record. The first part is a header of a fixed, small size.
  std::pair<std::string, std::string> begin(std::string_view pickle);
  // Before and after the bytes of the next storage that the pickle names.
  std::string begin_storage(uint64_t size);
  std::string end_record(uint32_t crc);
  // The archive's directory, with `summary` as its comment.
  std::string finish(Summary summary);

 private:
  struct Record {
    std::string name;
    uint64_t offset;
    uint64_t size;
    uint32_t crc = 0;
  };

  std::string begin_record(std::string_view name, uint64_t size);
  std::string whole_record(std::string_view name, std::string_view contents);

  std::vector<Record> records_;
  size_t storages_ = 0;
  uint64_t size_ = 0;
};

uint32_t extend_crc(uint32_t crc, Bytes bytes);

// Nothing unless it is a file that a TorchFrame has finished.
std::optional<Summary> summary_of_torch_file(const Location& file);

}  // namespace torchcairn
