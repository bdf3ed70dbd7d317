// What the fuzzers run. Each target builds files from its input, repairs their checksums, and reads
// them. It returns whether they were accepted. Any exception but a CheckpointError is a finding.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace torchcairn::fuzz {

struct Target {
  bool (*run)(std::string_view input);
  std::vector<std::string> (*seeds)();  // Sound inputs to start from.
};

extern const Target kManifest;
extern const Target kDelta;
extern const Target kRanks;
extern const Target kLayout;
extern const Target kSafetensors;
extern const Target kTensorFlow;
extern const Target kLibTorch;
extern const Target kPickled;
extern const Target kDistributed;
extern const Target kStepIndex;
extern const Target kBranch;

}  // namespace torchcairn::fuzz
