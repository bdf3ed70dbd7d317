#pragma once

#include <arrow/filesystem/type_fwd.h>

#include "torchcairn/file_system.h"

namespace torchcairn {

// One bucket or cluster, as Arrow reaches it.
struct ArrowStore {
  std::shared_ptr<arrow::fs::FileSystem> files;
  // What Arrow's paths lack of the URLs: "s3://", or "hdfs://host:port".
  std::string prefix;
  // Empty unless this is an object store.
  std::string bucket{};
  // Whether Abort() drops an upload. Arrow's default is to complete it.
  bool can_abort = false;
  // Whether a listing shows the directories that have no marker object. On GCS it does not, so all
  // below has to be listed.
  bool lists_prefixes = true;
  // The memory that Arrow holds for each upload.
  size_t write_buffer = 0;
  uint64_t largest_file = 0;  // Zero if there is no limit.
  // Sentences for the end of an error.
  std::string if_denied{};
  std::string if_unreachable{};
};

std::shared_ptr<FileSystem> make_arrow_file_system(ArrowStore store);

}  // namespace torchcairn
