#include "graph/fit.h"

#include "base/dtype.h"
#include "base/text.h"

namespace torchcairn {
namespace {

bool can_cast(DType from, DType to) {
  return !is_opaque(from) && !is_opaque(to) && (is_complex(to) || !is_complex(from));
}

}  // namespace

std::optional<std::string> misfit(const TensorSpec& saved, const TensorSpec& live, bool cast) {
  const auto both = [&] {
    return formatted("saved {}, live {}", saved.to_string(), live.to_string());
  };
  if (!live.traits.unshaped && saved.shape != live.shape) return both();
  if (saved.dtype != live.dtype && saved.stored_dtype != live.dtype) {
    if (!can_cast(saved.dtype, live.dtype)) return both() + ", which it cannot be cast to";
    if (!cast) return both() + ". Pass cast=True to convert it";
  }
  if (live.traits.overlapping) return "the live tensor's elements share memory. Clone it first";
  return std::nullopt;
}

}  // namespace torchcairn
