// The kinds of section in a manifest, and how much each may hold.
#pragma once

#include <cstdint>
#include <string_view>

namespace torchcairn {

// The numbers are stored, and a later version may add to them.
enum SectionKind : uint8_t { kSummary = 1, kGraph = 2, kFiles = 3, kPieces = 4 };

// Throws CorruptionError, naming no file, for a section that is past a limit.
void check_section_limits(SectionKind kind, std::string_view bytes);

}  // namespace torchcairn
