#include <random>

#include "fuzz/targets.h"
#include "support.h"
#include "torchcairn/logging.h"

namespace torchcairn::fuzz {
namespace {

const std::map<std::string, const Target*> kTargets = {{"manifest", &kManifest},
                                                       {"layout", &kLayout},
                                                       {"safetensors", &kSafetensors},
                                                       {"tensorflow", &kTensorFlow},
                                                       {"libtorch", &kLibTorch},
                                                       {"stepindex", &kStepIndex},
                                                       {"pickled", &kPickled},
                                                       {"distributed", &kDistributed},
                                                       {"branch", &kBranch},
                                                       {"delta", &kDelta},
                                                       {"ranks", &kRanks}};

class Fuzz : public ::testing::TestWithParam<std::string> {
 protected:
  Fuzz() {
    set_log_callback([](auto, auto&) {});
  }

  const Target& target_ = *kTargets.at(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Targets, Fuzz,
                         ::testing::Values("manifest", "layout", "safetensors", "tensorflow",
                                           "libtorch", "pickled", "distributed", "stepindex",
                                           "branch", "delta", "ranks"),
                         [](const auto& info) { return info.param; });

// Otherwise a fuzzer would never get past the checksums.
TEST_P(Fuzz, TheSeedsAreAcceptedAndSoAreSomeOfTheirMutations) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  const std::vector<std::string> seeds = target_.seeds();
  for (const std::string& seed : seeds) EXPECT_TRUE(target_.run(seed)) << &seed - seeds.data();
  int accepted = 0;
  for (int round = 0; round < 500; ++round) {
    std::string input = seeds[0];
    input[random() % input.size()] ^= 1;
    accepted += target_.run(input) ? 1 : 0;
  }
  EXPECT_GT(accepted, 25);
  EXPECT_LT(accepted, 475);
}

}  // namespace
}  // namespace torchcairn::fuzz
