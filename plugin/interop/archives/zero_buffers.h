// The flat buffers that DeepSpeed's ZeRO has its optimizer work on, and each parameter's place in
// them.
#pragma once

#include "interop/archives/rank_file.h"

namespace torchcairn::archives {

// A stretch of a flattened parameter, and where a rank has it.
struct Fragment {
  size_t rank = 0;
  int64_t first = 0;
  int64_t count = 0;
  int64_t offset = 0;  // In that rank's part of the buffer.
};

struct ZeroParameter {
  std::string name;
  Shape shape;
  std::vector<Fragment> fragments{};
};

// One buffer. The views are by rank.
struct ZeroBuffer {
  std::vector<ZeroParameter> parameters;
  std::vector<View> masters;
  std::map<std::string, std::vector<View>> slots;  // Only slots with an element for each master.

  // At stages 1 and 2 the parameters lie end to end, each with a gap after it, and that is cut.
  void place_end_to_end(const std::vector<int64_t>& gaps);
  // At stage 3 each parameter is cut by itself.
  void place_by_parameter();
};

// A tensor that is made of those fragments of the views.
VertexId add_fragments(Contents& contents, const ZeroParameter& parameter,
                       const std::vector<View>& views);

}  // namespace torchcairn::archives
