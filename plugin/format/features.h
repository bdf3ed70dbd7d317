// What a reader must know beyond format version 1. It refuses a checkpoint that has a bit which it
// does not know, so a save sets only those that it uses.
#pragma once

#include "format/records.h"

namespace torchcairn {

// The numbers are stored. The lowest bit has no meaning.
constexpr uint64_t kCompositeFeature = 2;
constexpr uint64_t kObjectFeature = 4;
constexpr uint64_t kLaterValuesFeature = 8;
constexpr uint64_t kPlainFileFeature = 16;
constexpr uint64_t kRankDifferenceFeature = 32;
constexpr uint64_t kRefusalFeature = 64;
constexpr uint64_t kMemoryOrderFeature = 128;
constexpr uint64_t kDeltaFeature = 256;
constexpr uint64_t kKnownFeatures = kDeltaFeature | kMemoryOrderFeature | kPlainFileFeature |
                                    kCompositeFeature | kObjectFeature | kLaterValuesFeature |
                                    kRankDifferenceFeature | kRefusalFeature;

uint64_t features_of(const Manifest& manifest);

}  // namespace torchcairn
