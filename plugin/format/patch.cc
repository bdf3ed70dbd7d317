// An update of one size changes a small number more often than a large one, and by more of its last
// places. So the changes are listed class by class of the old exponent, each with scales of its
// own.
#include "format/patch.h"

#include <zstd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "format/little_endian.h"

namespace torchcairn {
namespace {

constexpr unsigned kClasses = 1U << kClassBits;
constexpr unsigned kLargestScale = 15;

// A change's symbol is a code for its gap, and below that one for the size of its step.
constexpr unsigned kStepCodeBits = 3;
constexpr uint32_t kDirectGaps = 16;  // Later codes each stand for a number of bits.
constexpr unsigned kDirectGapBits = 4;

struct StepCode {
  uint64_t first;
  unsigned bits;
};
// The last code says that all of the step follows.
constexpr std::array<StepCode, 7> kStepCodes = {
    {{0, 0}, {1, 0}, {2, 0}, {3, 0}, {4, 2}, {8, 3}, {16, 5}}};
constexpr uint64_t kCodedSteps = 48;
constexpr auto kCodeOfStep = [] {
  std::array<uint8_t, kCodedSteps> codes{};
  for (size_t code = 0; code < kStepCodes.size(); ++code)
    std::fill(codes.begin() + kStepCodes.at(code).first, codes.end(), static_cast<uint8_t>(code));
  return codes;
}();

// How many low bits of a class's gaps and steps are left out of their codes.
struct ClassHead {
  uint32_t count = 0;
  unsigned gap_scale = 0;
  unsigned step_scale = 0;
};
using ClassHeads = std::array<ClassHead, kClasses>;

constexpr uint64_t low_bits(uint64_t number, unsigned count) {
  return number & ((uint64_t{1} << count) - 1);
}

// Bits, from the lowest of each byte up. Both move at most 56 at a time.
class BitWriter {
 public:
  explicit BitWriter(char* room) : start_(room), next_(room) {}

  void put(uint64_t bits, unsigned count) {
    waiting_ |= bits << filled_;
    filled_ += count;
    std::memcpy(next_, &waiting_, sizeof waiting_);
    next_ += filled_ / 8;
    waiting_ >>= filled_ / 8 * 8;
    filled_ %= 8;
  }
  std::string_view written() const { return {start_, next_ + (filled_ > 0 ? 1 : 0)}; }

 private:
  char* start_;
  char* next_;
  uint64_t waiting_ = 0;
  unsigned filled_ = 0;
};

class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  uint64_t take(unsigned count) {
    const size_t byte = position_ / 8;
    uint64_t word = 0;
    if (byte + sizeof word <= bytes_.size()) {
      word = read_fixed<uint64_t>(bytes_, byte);
    } else if (byte < bytes_.size()) {
      std::memcpy(&word, &bytes_[byte], bytes_.size() - byte);
    }
    word >>= position_ % 8;
    position_ += count;
    return low_bits(word, count);
  }
  bool has_ended_exactly() const { return (position_ + 7) / 8 == bytes_.size(); }

 private:
  std::string_view bytes_;
  uint64_t position_ = 0;
};

template <typename Work>
auto with_element_type(unsigned width, Work work) {
  if (width == 1) return work(uint8_t{});
  if (width == 2) return work(uint16_t{});
  return width == 4 ? work(uint32_t{}) : work(uint64_t{});
}

template <typename Element>
Element element_at(Bytes block, size_t position) {
  Element element;
  std::memcpy(&element, &block[position * sizeof element], sizeof element);
  return element;
}

// So that the highest class holds the few largest elements.
unsigned lowest_exponent(ElementBits bits, Bytes block) {
  std::array<unsigned, 128> exponents{};
  const size_t count = block.size() / bits.width;
  for (size_t i = 0; i < exponents.size(); ++i) {
    uint64_t element = 0;
    std::memcpy(&element, &block[i * 7919 % count * bits.width], bits.width);
    exponents.at(i) = element >> bits.exponent_shift & bits.exponent_mask;
  }
  auto* const high = exponents.end() - 3;
  std::ranges::nth_element(exponents, high);
  return std::max(*high, kClasses - 1) - (kClasses - 1);
}

// Each byte of a number has seven of its bits, and says whether more follow.
void append_number(std::string& out, uint32_t number) {
  for (; number >= 0x80; number >>= 7U) out += static_cast<char>(number | 0x80U);
  out += static_cast<char>(number);
}

bool take_number(std::string_view& in, uint32_t& number) {
  number = 0;
  for (unsigned shift = 0; shift < 28 && !in.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(in[0]);
    in.remove_prefix(1);
    number |= (byte & 0x7FU) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

template <typename T>
T* at_least(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

uint64_t* classes_of(ElementBits bits, unsigned lowest, Bytes block, std::vector<uint64_t>& room) {
  const size_t count = block.size() / bits.width;
  uint64_t* planes = at_least(room, kClassBits * ((count + 63) / 64));
  delta_kernel().classify(bits, lowest, block.data(), count, planes);
  return planes;
}

// A step is the difference of two bit patterns, as a sign in the lowest bit and its size less one.
template <typename Element>
uint64_t step_between(Element before, Element after) {
  // Without a branch, since the sign is random.
  const auto difference =
      static_cast<uint64_t>(int64_t{static_cast<std::make_signed_t<Element>>(after - before)});
  const uint64_t is_down = difference >> 63U;
  return 2 * ((difference ^ -is_down) + is_down - 1) + is_down;
}

template <typename Element>
Element after_step(Element before, uint64_t step) {
  const uint64_t size = step / 2 + 1;
  return static_cast<Element>(before + (size ^ -(step % 2)) + step % 2);
}

ClassHead head_for(std::span<const uint32_t> gaps, std::span<const uint64_t> steps) {
  uint64_t all_gaps = 0;
  uint64_t all_widths = 0;  // A mean of the steps themselves would follow those that cross zero.
  for (const uint32_t gap : gaps) all_gaps += gap;
  for (const uint64_t step : steps) all_widths += std::bit_width(step / 2);
  const auto scale = [](int width) {
    return std::clamp<unsigned>(width, 2, kLargestScale + 2) - 2;
  };
  return {static_cast<uint32_t>(gaps.size()), scale(std::bit_width(all_gaps / gaps.size())),
          scale(static_cast<int>((all_widths + steps.size() / 2) / steps.size()))};
}

uint8_t put_change(uint32_t gap, uint64_t step, ClassHead head, unsigned width, BitWriter& out) {
  uint32_t gap_code = gap >> head.gap_scale;
  unsigned gap_bits = head.gap_scale;
  if (gap_code >= kDirectGaps) {
    const unsigned more = std::bit_width(gap_code) - 1;
    gap_code = kDirectGaps + more - kDirectGapBits;
    gap_bits += more;
  }
  out.put(low_bits(gap, gap_bits), gap_bits);
  const uint64_t scaled = step >> (head.step_scale + 1);
  if (scaled >= kCodedSteps) {
    for (unsigned bit = 0; bit < 8 * width; bit += 8) out.put(low_bits(step >> bit, 8), 8);
    return gap_code << kStepCodeBits | kStepCodes.size();
  }
  const uint8_t code = kCodeOfStep[scaled];
  const auto [first, bits] = kStepCodes[code];
  out.put(step - (first << (head.step_scale + 1)), head.step_scale + 1 + bits);
  return gap_code << kStepCodeBits | code;
}

// Gaps that are too large to be real come out as the largest.
void take_change(uint8_t symbol, ClassHead head, unsigned width, BitReader& in, uint32_t& gap,
                 uint64_t& step) {
  const uint32_t gap_code = symbol >> kStepCodeBits;
  if (gap_code < kDirectGaps) {
    gap = gap_code << head.gap_scale | in.take(head.gap_scale);
  } else {
    const unsigned bits = head.gap_scale + gap_code - kDirectGaps + kDirectGapBits;
    gap = std::min<uint64_t>(uint64_t{1} << bits | in.take(bits), UINT32_MAX);
  }
  const size_t code = low_bits(symbol, kStepCodeBits);
  if (code == kStepCodes.size()) {
    step = 0;
    for (unsigned bit = 0; bit < 8 * width; bit += 8) step |= in.take(8) << bit;
    return;
  }
  const auto [first, bits] = kStepCodes[code];
  step = (first << (head.step_scale + 1)) + in.take(head.step_scale + 1 + bits);
}

}  // namespace

const DeltaKernel& delta_kernel() {
#ifdef __x86_64__
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512vbmi2") &&
                          __builtin_cpu_supports("avx512vpopcntdq");
  static const DeltaKernel& best = !__builtin_cpu_supports("bmi2")  ? kBaselineDeltaKernel
                                   : has_avx512                     ? kAvx512DeltaKernel
                                   : __builtin_cpu_supports("avx2") ? kAvx2DeltaKernel
                                                                    : kBaselineDeltaKernel;
  return best;
#else
  return kBaselineDeltaKernel;
#endif
}

ElementBits element_bits(DType dtype) {
  using enum DType;
  switch (dtype) {
    case kFloat64:
    case kComplex128:
      return {8, 52, 0x7FF};
    case kFloat32:
    case kComplex64:
      return {4, 23, 0xFF};
    case kBFloat16:
      return {2, 7, 0xFF};
    case kFloat16:
    case kComplex32:
      return {2, 10, 0x1F};
    case kFloat8E4M3FN:
    case kFloat8E4M3FNUZ:
      return {1, 3, 0xF};
    case kFloat8E5M2:
    case kFloat8E5M2FNUZ:
      return {1, 2, 0x1F};
    default:
      return {static_cast<unsigned>(element_size(dtype)), 0, 0};
  }
}

struct PatchEncoder::Buffers {
  std::unique_ptr<ZSTD_CCtx, size_t (*)(ZSTD_CCtx*)> zstd{ZSTD_createCCtx(), ZSTD_freeCCtx};
  std::vector<uint64_t> planes;
  std::vector<uint32_t> positions;
  std::vector<uint32_t> gaps;
  std::vector<uint64_t> steps;
  std::vector<uint8_t> symbols;
  std::vector<char> bits;
  std::vector<char> frame;

  // zstd gives each of its blocks a code of its own, which pays once a block has enough symbols.
  std::string_view compress(const ClassHeads& heads, size_t total) {
    constexpr size_t kSmallestZstdBlock = 800;
    ZSTD_CCtx_reset(zstd.get(), ZSTD_reset_session_only);
    ZSTD_CCtx_setPledgedSrcSize(zstd.get(), total);
    const size_t room = ZSTD_compressBound(total) + 8 * kClasses;
    ZSTD_outBuffer out{at_least(frame, room), room, 0};
    ZSTD_inBuffer in{symbols.data(), 0, 0};
    for (const ClassHead& head : heads) {
      in.size += head.count;
      if (std::min(in.size - in.pos, total - in.size) >= kSmallestZstdBlock)
        ZSTD_compressStream2(zstd.get(), &out, &in, ZSTD_e_flush);
    }
    if (ZSTD_compressStream2(zstd.get(), &out, &in, ZSTD_e_end) != 0) throw std::bad_alloc();
    return {frame.data(), out.pos};
  }
};

// The symbols are nearly independent, so looking for repeats would only take time.
PatchEncoder::PatchEncoder() : buffers_(std::make_unique<Buffers>()) {
  ZSTD_CCtx* zstd = buffers_->zstd.get();
  if (zstd == nullptr) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(zstd, ZSTD_c_compressionLevel, 1);
  ZSTD_CCtx_setParameter(zstd, ZSTD_c_minMatch, 7);
  ZSTD_CCtx_setParameter(zstd, ZSTD_c_hashLog, 6);
}

PatchEncoder::~PatchEncoder() = default;

std::string PatchEncoder::encode(DType dtype, Bytes before, Bytes after, const uint64_t* changed) {
  Buffers& it = *buffers_;
  const ElementBits bits = element_bits(dtype);
  const size_t count = before.size() / bits.width;
  size_t total = 0;
  for (size_t word = 0; word < (count + 63) / 64; ++word) total += std::popcount(changed[word]);
  const unsigned lowest = lowest_exponent(bits, before);
  const uint64_t* planes = classes_of(bits, lowest, before, it.planes);
  uint32_t* const positions = at_least(it.positions, total);
  uint32_t* const gaps = at_least(it.gaps, total);
  uint64_t* const steps = at_least(it.steps, total);
  uint8_t* symbol = at_least(it.symbols, total);
  BitWriter extras(at_least(it.bits, 16 * (total + 1)));

  ClassHeads heads;
  std::string patch;
  append_number(patch, lowest);
  for (size_t left = total, number = 0; left > 0; left -= heads.at(number++).count) {
    const size_t found =
        delta_kernel().find_changed(planes, count, number, changed, positions, gaps);
    append_number(patch, found);
    if (found == 0) continue;
    with_element_type(bits.width, [&]<typename Element>(Element) {
      for (size_t i = 0; i < found; ++i) {
        steps[i] = step_between(element_at<Element>(before, positions[i]),
                                element_at<Element>(after, positions[i]));
      }
    });
    const ClassHead head = heads.at(number) = head_for({gaps, found}, {steps, found});
    patch += static_cast<char>(head.gap_scale << 4U | head.step_scale);
    for (size_t i = 0; i < found; ++i)
      *symbol++ = put_change(gaps[i], steps[i], head, bits.width, extras);
  }
  std::string whole;
  append_number(whole, total);
  return whole.append(patch).append(it.compress(heads, total)).append(extras.written());
}

struct PatchDecoder::Buffers {
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> zstd{ZSTD_createDCtx(), ZSTD_freeDCtx};
  std::vector<uint64_t> planes;
  std::vector<uint32_t> positions;
  std::vector<uint64_t> steps;
  std::vector<uint8_t> symbols;
};

PatchDecoder::PatchDecoder() : buffers_(std::make_unique<Buffers>()) {
  if (!buffers_->zstd) throw std::bad_alloc();
}

PatchDecoder::~PatchDecoder() = default;

bool PatchDecoder::apply(DType dtype, std::string_view patch, MutableBytes block) {
  Buffers& it = *buffers_;
  const ElementBits bits = element_bits(dtype);
  const size_t count = block.size() / bits.width;
  uint32_t total = 0;
  uint32_t lowest = 0;
  if (!take_number(patch, total) || !take_number(patch, lowest) || total > count ||
      lowest > bits.exponent_mask)
    return false;
  ClassHeads heads;
  for (size_t left = total, number = 0; left > 0; left -= heads.at(number++).count) {
    uint32_t found = 0;
    if (number == kClasses || !take_number(patch, found) || found > left || patch.empty())
      return false;
    if (found == 0) continue;
    const auto scales = static_cast<uint8_t>(patch[0]);
    heads.at(number) = {found, scales / 16U, scales % 16U};
    patch.remove_prefix(1);
  }
  const size_t frame = ZSTD_findFrameCompressedSize(patch.data(), patch.size());
  const uint8_t* symbol = at_least(it.symbols, total);
  if (ZSTD_isError(frame) != 0 ||
      ZSTD_decompressDCtx(it.zstd.get(), it.symbols.data(), total, patch.data(), frame) != total)
    return false;

  const uint64_t* planes = classes_of(bits, lowest, block, it.planes);
  uint32_t* const positions = at_least(it.positions, total);
  uint64_t* const steps = at_least(it.steps, total);
  BitReader extras(patch.substr(frame));
  for (unsigned number = 0; number < kClasses; ++number) {
    const ClassHead head = heads.at(number);
    for (size_t i = 0; i < head.count; ++i)
      take_change(*symbol++, head, bits.width, extras, positions[i], steps[i]);
    if (!delta_kernel().locate_gaps(planes, count, number, positions, head.count)) return false;
    with_element_type(bits.width, [&]<typename Element>(Element) {
      for (size_t i = 0; i < head.count; ++i) {
        const Element after = after_step(element_at<Element>(block, positions[i]), steps[i]);
        std::memcpy(&block[positions[i] * sizeof after], &after, sizeof after);
      }
    });
  }
  return extras.has_ended_exactly();
}

}  // namespace torchcairn
