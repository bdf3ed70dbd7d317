// One save at two places. Either may have been given metrics, metadata or assets since the copy.
#pragma once

#include "format/manifest.h"

namespace torchcairn {

struct Twins {
  struct Twin {
    Location place;
    Summary summary;
    FileTable table;
  };
  Twin source;
  Twin target;

  // Brings the target up to date. Where a value differs, the original's counts over its
  // copy's. Throws AlreadyExistsError if an asset differs.
  void carry_additions() const;
  // Throws AlreadyExistsError if the target has additions that the source lacks.
  void check_target_is_replaceable() const;
};

}  // namespace torchcairn
