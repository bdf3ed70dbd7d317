#include "graph/fit.h"

#include "base/dtype.h"
#include "base/language.h"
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
    if (!cast) return formatted("{}. Pass {} to convert it", both(), flag_text("cast", true));
  }
  if (live.traits.overlapping) return "the live tensor's elements share memory. Clone it first";
  return std::nullopt;
}

std::optional<std::string> composite_misfit(const Value& saved, const Value& live) {
  if (saved == live) return std::nullopt;
  for (const auto& [one, other] : {std::pair(&saved, &live), std::pair(&live, &saved)}) {
    for (const auto& [name, own] : one->items()) {
      const Value* theirs = other->find(name);
      if (theirs != nullptr && *theirs == own) continue;
      const auto text = [&](const Value& side) {
        return side.find(name) == nullptr ? "none" : side[name].to_string();
      };
      return formatted(
          "saved with the {} {}, live with {}. {}", name, text(saved), text(live),
          name == "layout" ? kOtherSharding : "Make the live one as the saved one was");
    }
  }
  return std::nullopt;
}

}  // namespace torchcairn
