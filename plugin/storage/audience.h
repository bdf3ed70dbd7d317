#pragma once

#include <cstdint>

namespace torchcairn {

// Who may read a file, besides its owner.
struct Audience {
  // From the narrowest to the widest.
  enum class Kind : uint8_t {
    kNobody,
    kOneGroup,
    kUsualGroup,  // The group or the access list that a directory gives to any new file.
    kEveryone,
  };

  Kind kind = Kind::kEveryone;
  uint32_t group = 0;  // For kOneGroup.

  // Keeps only those who are in `other` too.
  void narrow_to(const Audience& other) {
    if (other.kind < kind) {
      *this = other;
    } else if (other.kind == kind && other.group != group) {
      *this = {Kind::kNobody};
    }
  }

  bool operator==(const Audience&) const = default;
};

}  // namespace torchcairn
