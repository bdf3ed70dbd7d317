#pragma once

#include <arrow/filesystem/type_fwd.h>

#include "torchcairn/file_system.h"

namespace torchcairn {

// One bucket or cluster, as Arrow reaches it.
struct ArrowStore {
  std::shared_ptr<arrow::fs::FileSystem> files;
  // What Arrow's paths lack of the URLs: "s3://", or "hdfs://host:port".
  std::string prefix;
  // Empty for HDFS, which has real directories, and shows a file while it is being written.
  std::string bucket{};
  // The memory that Arrow holds for each upload.
  size_t write_buffer = 0;
  // Sentences for the end of an error.
  std::string if_denied{};
  std::string if_unreachable{};
};

// Always an object store: HDFS cannot replace a file atomically through its C library either.
std::shared_ptr<FileSystem> make_arrow_file_system(ArrowStore store);

}  // namespace torchcairn
