// Manifests with right checksums around any contents.
#pragma once

#include "format/hash.h"
#include "format/little_endian.h"
#include "format/sections.h"

namespace torchcairn::test {

struct RawSection {
  uint32_t kind;
  std::string bytes;
  uint32_t first_tensor = 0;
};

// Makes the frame's own checksum right, if the manifest is long enough to have one.
inline std::string with_sound_frame(std::string manifest) {
  if (manifest.size() < 32) return manifest;
  const uint64_t frame = 32 + 32 * uint64_t{read_fixed<uint32_t>(manifest, 24)};
  if (frame + kHashSize > manifest.size()) return manifest;
  return manifest.replace(frame, kHashSize, hash_of(std::string_view(manifest).substr(0, frame)));
}

inline std::string framed(const std::vector<RawSection>& sections) {
  std::string manifest("\211CAIRN\r\n\1\0\0\0\1\0\0\0\0\0\0\0\0\0\0\0", 24);
  append_fixed<uint64_t>(manifest, sections.size());
  for (const RawSection& section : sections) {
    append_fixed(manifest, section.kind);
    append_fixed(manifest, section.first_tensor);
    append_fixed<uint64_t>(manifest, section.bytes.size());
    manifest += hash_of(section.bytes);
  }
  manifest += hash_of(manifest);
  for (const RawSection& section : sections) manifest += section.bytes;
  return manifest;
}

inline std::vector<RawSection> sections_of(std::string_view manifest) {
  std::vector<RawSection> sections;
  const size_t frame = 32 + 32 * read_fixed<uint64_t>(manifest, 24);
  for (size_t row = 32, offset = frame + kHashSize; row < frame; row += 32) {
    const auto size = read_fixed<uint64_t>(manifest, row + 8);
    sections.push_back({read_fixed<uint32_t>(manifest, row),
                        std::string(manifest.substr(offset, size)),
                        read_fixed<uint32_t>(manifest, row + 4)});
    offset += size;
  }
  return sections;
}

}  // namespace torchcairn::test
