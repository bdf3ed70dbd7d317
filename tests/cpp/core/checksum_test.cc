#include "engine/checksum.h"

#include <random>

#include "layout/box.h"
#include "support.h"

namespace torchcairn::test {
namespace {

uint64_t checksum_of(const HostView& view, const Shape& shape, const IoOptions& io = {}) {
  const HostArray array(view, shape);
  const TensorSlice slice{.stored_dtype = view.dtype,
                          .box = whole(shape),
                          .array = &array,
                          .local_origin = whole(shape).origin};
  return checksums_of(std::array{&slice}, io).at(0);
}

TEST(Checksum, DependsOnTheElementsAndNotOnHowTheyLie) {
  std::mt19937 random(1);  // NOLINT(*-random-generator-seed)
  for (const Shape& shape : {Shape{1, 1}, Shape{3, 5}, Shape{7, 4099}, Shape{2101, 4097}}) {
    std::vector<std::byte> rows(volume(shape));
    std::vector<std::byte> columns(rows.size());
    std::vector<std::byte> padded(shape[0] * (shape[1] + 3));
    for (int64_t i = 0; i < volume(shape); ++i) {
      const auto [row, column] = std::div(i, shape[1]);
      rows[i] = columns[column * shape[0] + row] = padded[row * (shape[1] + 3) + column] =
          static_cast<std::byte>(random());
    }
    const uint64_t dense = checksum_of({rows.data(), DType::kUInt8, {shape[1], 1}}, shape);
    EXPECT_EQ(dense, checksum_of({columns.data(), DType::kUInt8, {1, shape[0]}}, shape));
    EXPECT_EQ(dense, checksum_of({padded.data(), DType::kUInt8, {shape[1] + 3, 1}}, shape,
                                 {.memory_budget = 1U << 20U, .threads = 3}));
  }
}

TEST(Checksum, NoticesBitsSignsAndSwaps) {
  std::mt19937 random(2);  // NOLINT(*-random-generator-seed)
  std::vector<uint32_t> words(3 * kChecksumColumns + 5);
  for (uint32_t& word : words) word = random();
  const auto checksum = [](std::vector<uint32_t> own) {
    return checksum_of({reinterpret_cast<std::byte*>(own.data()), DType::kInt32, {1}},
                       {std::ssize(own)});
  };
  const uint64_t original = checksum(words);
  for (int turn = 0; turn < 2000; ++turn) {
    const size_t a = random() % words.size();
    // The same column of another row, or any other word.
    const size_t b = (a + (turn % 2 == 0 ? kChecksumColumns : 1 + random() % 99)) % words.size();
    std::array changed = {words, words, words};
    changed[0][a] ^= 1U << (random() % 32);
    changed[1][a] ^= 1U << 31U;
    changed[1][b] ^= 1U << 31U;
    std::swap(changed[2][a], changed[2][b]);
    for (const std::vector<uint32_t>& other : changed) ASSERT_NE(checksum(other), original);
  }
}

}  // namespace
}  // namespace torchcairn::test
