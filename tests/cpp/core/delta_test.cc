// The encoding of deltas. tests/python/api/test_deltas.py has the runs that use it.
#include <numeric>
#include <random>

#include "format/patch.h"
#include "layout/box.h"
#include "support.h"

namespace torchcairn::test {
namespace {

using Block = std::vector<std::byte>;

std::vector<const DeltaKernel*> runnable_kernels() {
  std::vector kernels = {&kBaselineDeltaKernel, &delta_kernel()};
#ifdef __x86_64__
  if (&delta_kernel() == &kAvx512DeltaKernel) kernels.push_back(&kAvx2DeltaKernel);
#endif
  return kernels;
}

// Random bits, of which some elements change by a little and a few by anything.
struct Versions {
  explicit Versions(uint32_t seed) : random(seed) {
    using enum DType;
    constexpr std::array kDTypes = {kBFloat16, kFloat16, kFloat32, kFloat64,     kComplex128,
                                    kBool,     kInt16,   kInt64,   kFloat8E4M3FN};
    dtype = kDTypes.at(seed % kDTypes.size());
    bits = element_bits(dtype);
    count = 2 * (1 + random() % (random() % 4 == 0 ? 40'000 : 100));
    before.resize(count * bits.width);
    for (std::byte& byte : before) byte = static_cast<std::byte>(random());
    after = before;
    for (size_t left = 1 + random() % (1 + count / (1 + random() % 50)); left > 0; --left) {
      const size_t place = random() % count * bits.width;
      const size_t byte = place + (random() % 8 == 0 ? random() % bits.width : 0);
      after[byte] =
          before[byte] ^ static_cast<std::byte>(1 + random() % (random() % 2 == 0 ? 3 : 255));
    }
  }

  std::vector<uint64_t> mask() const {
    std::vector<uint64_t> words((count + 63) / 64);
    for (size_t i = 0; i < before.size(); ++i)
      words[i / bits.width / 64] |= uint64_t{before[i] != after[i]} << (i / bits.width % 64);
    return words;
  }

  std::mt19937 random;
  DType dtype = DType::kUInt8;
  ElementBits bits{};
  size_t count = 0;
  Block before;
  Block after;
};

TEST(Delta, EveryKernelFindsTheSameChangesAndUndoesThem) {
  for (uint32_t seed = 0; seed < 90; ++seed) {
    const Versions it(seed);
    const std::vector<uint64_t> expected = it.mask();
    std::set<std::vector<uint64_t>> all_planes;
    for (const DeltaKernel* kernel : runnable_kernels()) {
      Block held = it.before;
      Block olds((it.count + 64) * it.bits.width);
      std::vector<uint64_t> mask(expected.size());
      const size_t changed = kernel->overwrite(it.bits.width, held.data(), it.after.data(),
                                               it.count, it.count, mask.data(), olds.data());
      ASSERT_TRUE(held == it.after && mask == expected) << seed;
      kernel->put_back(it.bits.width, held.data(), it.after.data(), it.count, mask.data(),
                       olds.data());
      ASSERT_TRUE(held == it.before) << seed;

      std::vector<uint64_t> planes(kClassBits * mask.size());
      kernel->classify(it.bits, it.bits.exponent_mask / 2, held.data(), it.count, planes.data());
      all_planes.insert(planes);
      size_t listed = 0;
      for (unsigned of_class = 0; of_class < 1U << kClassBits; ++of_class) {
        std::vector<uint32_t> positions(changed);
        std::vector<uint32_t> gaps(changed);
        const size_t found = kernel->find_changed(planes.data(), it.count, of_class, mask.data(),
                                                  positions.data(), gaps.data());
        ASSERT_TRUE(kernel->locate_gaps(planes.data(), it.count, of_class, gaps.data(), found) &&
                    gaps == positions)
            << seed;
        listed += found;
      }
      EXPECT_EQ(listed, changed) << seed;
    }
    EXPECT_EQ(all_planes.size(), 1) << seed;
  }
}

TEST(Delta, APatchGivesEveryBitBackAndIsRefusedIfItIsCutShort) {
  PatchEncoder encoder;
  PatchDecoder decoder;
  for (uint32_t seed = 0; seed < 450; ++seed) {
    Versions it(seed);
    const std::string patch = encoder.encode(it.dtype, it.before, it.after, it.mask().data());
    Block block = it.before;
    ASSERT_TRUE(decoder.apply(it.dtype, patch, block) && block == it.after) << seed;
    EXPECT_FALSE(decoder.apply(it.dtype, patch.substr(0, it.random() % patch.size()), it.before))
        << seed;
  }
}

TEST(Delta, AnyStretchOfABoxIsAFewBoxes) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  for (int round = 0; round < 500; ++round) {
    Box box;
    for (size_t rank = random() % 5; rank > 0; --rank) {
      box.origin.push_back(static_cast<int64_t>(random() % 3));
      box.shape.push_back(static_cast<int64_t>(1 + random() % 5));
    }
    int64_t next = static_cast<int64_t>(random()) % volume(box.shape);
    const int64_t end = next + 1 + static_cast<int64_t>(random()) % (volume(box.shape) - next);
    size_t parts = 0;
    for_each_box_between(box, next, end, [&](const Box& part) {
      ++parts;
      EXPECT_EQ(intersect(part, box), part);
      for_each_slab(translate(part, box.origin, whole(box.shape).origin), 1,
                    [&](const Box& element) {
                      EXPECT_EQ(offset_of(element.origin, dense_strides(box.shape)), next++);
                    });
    });
    EXPECT_TRUE(next == end && parts <= 2 * box.shape.size() + 1) << round;
  }
}

}  // namespace
}  // namespace torchcairn::test
