// The loops over 64 elements are left to the compiler, which makes a few vector instructions of
// each.
#include "format/delta_kernel.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace torchcairn {
namespace {

constexpr size_t kWord = 64;

// The highest bit of each of 64 bytes.
uint64_t highest_bits(const uint8_t* bytes) {
#if defined(__AVX512BW__)
  return _mm512_movepi8_mask(_mm512_loadu_si512(bytes));
#else
  uint64_t bits = 0;
#if defined(__AVX2__)
  for (size_t i = 0; i < kWord; i += 32) {
    const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + i));
    bits |= uint64_t{static_cast<uint32_t>(_mm256_movemask_epi8(some))} << i;
  }
#elif defined(__SSE2__)
  for (size_t i = 0; i < kWord; i += 16) {
    const __m128i some = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes + i));
    bits |= uint64_t{static_cast<uint32_t>(_mm_movemask_epi8(some))} << i;
  }
#else
  for (size_t i = 0; i < kWord; i += 8) {
    uint64_t some = 0;
    __builtin_memcpy(&some, bytes + i, 8);
    bits |= (some & 0x8080808080808080U) * 0x0002040810204081U >> 56U << i;
  }
#endif
  return bits;
#endif
}

// The position of the set bit that has `rank` others below it.
unsigned position_of(uint64_t word, unsigned rank) {
#ifdef __BMI2__
  return __builtin_ctzll(_pdep_u64(uint64_t{1} << rank, word));
#else
  for (; rank > 0; --rank) word &= word - 1;
  return __builtin_ctzll(word);
#endif
}

// How many of 16 numbers, which are all below 2^15, are no larger than `limit`.
size_t count_up_to(const uint16_t* numbers, uint16_t limit) {
#ifdef __AVX2__
  const __m256i larger =
      _mm256_cmpgt_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(numbers)),
                         _mm256_set1_epi16(static_cast<int16_t>(limit)));
  return 16 - __builtin_popcount(_mm256_movemask_epi8(larger)) / 2;
#else
  size_t count = 0;
  for (size_t i = 0; i < 16; ++i) count += numbers[i] <= limit ? 1 : 0;
  return count;
#endif
}

// Calls `work` with a zero of the unsigned type of that width.
template <typename Work>
auto with_width(unsigned width, Work work) {
  if (width == 1) return work(uint8_t{});
  if (width == 2) return work(uint16_t{});
  return width == 4 ? work(uint32_t{}) : work(uint64_t{});
}

// Up to 64 elements, and zeros after them. Tensors need not be aligned.
template <typename Element>
struct Word {
  Word(const void* data, size_t first, size_t count) {
    const char* from = static_cast<const char*>(data) + first * sizeof(Element);
    if (count - first >= kWord) {
      __builtin_memcpy(elements, from, sizeof elements);
    } else {
      __builtin_memset(elements, 0, sizeof elements);
      __builtin_memcpy(elements, from, (count - first) * sizeof(Element));
    }
  }

  void store(void* data, size_t first, size_t count) const {
    char* to = static_cast<char*>(data) + first * sizeof(Element);
    if (count - first >= kWord) {
      __builtin_memcpy(to, elements, sizeof elements);
    } else {
      __builtin_memcpy(to, elements, (count - first) * sizeof(Element));
    }
  }

  // A cache line that is not written need not go back to memory. A branch would cost more than
  // that.
  void store_lines(Element* to, uint64_t changed) const {
    constexpr size_t kInLine = 64 / sizeof(Element);
    Element nowhere[kWord];
    Element* const places[2] = {nowhere, to};
    for (size_t i = 0; i < kWord; i += kInLine)
      __builtin_memcpy(places[changed >> i << (kWord - kInLine) != 0] + i, elements + i, 64);
  }

  Element elements[kWord];
};

template <typename Element>
uint64_t differences(const Word<Element>& a, const Word<Element>& b) {
  uint8_t flags[kWord];
  for (size_t i = 0; i < kWord; ++i) flags[i] = a.elements[i] != b.elements[i] ? 0xFF : 0;
  return highest_bits(flags);
}

// The number of changes is random, so the first few are taken without asking whether they exist.
template <typename Element>
void pack_changed(const Word<Element>& word, uint64_t mask, Element* out) {
  constexpr uint64_t kLast = uint64_t{1} << (kWord - 1);
  do {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i, mask &= mask - 1)
      *out++ = word.elements[__builtin_ctzll(mask | kLast)];
  } while (mask != 0);
}

#ifdef __AVX512VBMI2__
void pack_changed(const Word<uint16_t>& word, uint64_t mask, uint16_t* out) {
  const auto low = static_cast<uint32_t>(mask);
  _mm512_storeu_si512(out, _mm512_maskz_compress_epi16(low, _mm512_loadu_si512(word.elements)));
  _mm512_storeu_si512(
      out + __builtin_popcount(low),
      _mm512_maskz_compress_epi16(mask >> 32U, _mm512_loadu_si512(word.elements + 32)));
}

void unpack_changed(const uint16_t* in, uint64_t mask, Word<uint16_t>& word) {
  for (uint16_t* half = word.elements; half < word.elements + kWord; half += 32) {
    const auto own = static_cast<uint32_t>(mask);
    _mm512_storeu_si512(half, _mm512_mask_expandloadu_epi16(_mm512_loadu_si512(half), own, in));
    in += __builtin_popcount(own);
    mask >>= 32U;
  }
}
#endif

template <typename Element>
void unpack_changed(const Element* in, uint64_t mask, Word<Element>& word) {
  for (; mask != 0; mask &= mask - 1) word.elements[__builtin_ctzll(mask)] = *in++;
}

size_t overwrite(unsigned width, void* held, const void* fresh, size_t count, size_t most,
                 uint64_t* changed, void* olds) {
  return with_width(width, [&]<typename Element>(Element) {
    size_t found = 0;
    for (size_t first = 0; first < count; first += kWord) {
      for (size_t line = 0; line < sizeof(Word<Element>); line += 64) {
        constexpr size_t kAhead = 2048;
        __builtin_prefetch(static_cast<char*>(held) + first * sizeof(Element) + line + kAhead);
        __builtin_prefetch(static_cast<const char*>(fresh) + first * sizeof(Element) + line +
                           kAhead);
      }
      const Word<Element> before(held, first, count);
      const Word<Element> after(fresh, first, count);
      const uint64_t mask = changed[first / kWord] = differences(before, after);
      if (found <= most) pack_changed(before, mask, static_cast<Element*>(olds) + found);
      found += __builtin_popcountll(mask);
      count - first < kWord ? after.store(held, first, count)
                            : after.store_lines(static_cast<Element*>(held) + first, mask);
    }
    return found;
  });
}

void put_back(unsigned width, void* out, const void* data, size_t count, const uint64_t* changed,
              const void* olds) {
  with_width(width, [&]<typename Element>(Element) {
    const auto* next = static_cast<const Element*>(olds);
    for (size_t first = 0; first < count; first += kWord) {
      Word<Element> word(data, first, count);
      unpack_changed(next, changed[first / kWord], word);
      next += __builtin_popcountll(changed[first / kWord]);
      word.store(out, first, count);
    }
  });
}

size_t words_for(size_t count) { return (count + kWord - 1) / kWord; }

void classify(ElementBits bits, unsigned lowest, const void* data, size_t count, uint64_t* planes) {
  const size_t words = words_for(count);
  with_width(bits.width, [&]<typename Element>(Element) {
    constexpr int16_t kHighest = (1 << kClassBits) - 1;
    const auto shift = static_cast<uint8_t>(bits.exponent_shift % (8 * sizeof(Element)));
    const auto mask = static_cast<Element>(bits.exponent_mask);
    const auto floor = static_cast<int16_t>(lowest);
    for (size_t word = 0; word < words; ++word) {
      const Word<Element> some(data, word * kWord, count);
      uint8_t classes[kWord];
      for (size_t i = 0; i < kWord; ++i) {
        const auto exponent =
            static_cast<Element>(static_cast<Element>(some.elements[i] >> shift) & mask);
        const auto above = static_cast<int16_t>(static_cast<int16_t>(exponent) - floor);
        const int16_t at_least = above < 0 ? int16_t{0} : above;
        classes[i] =
            static_cast<uint8_t>((at_least > kHighest ? kHighest : at_least) << (8 - kClassBits));
      }
#pragma GCC unroll 4
      for (unsigned plane = kClassBits; plane-- > 0;) {
        planes[plane * words + word] = highest_bits(classes);
        for (uint8_t& it : classes) it += it;
      }
    }
  });
}

// One class's members, a stretch of words at a time.
class Members {
 public:
  static constexpr size_t kStretch = 256;

  Members(const uint64_t* planes, size_t count, unsigned of_class)
      : planes_(planes), count_(count), class_(of_class) {}

  // Moves on to the stretch that starts at the word `first`, and returns its number of words.
  size_t load(size_t first) {
    const size_t words = words_for(count_);
    const size_t size = words - first < kStretch ? words - first : kStretch;
    uint64_t flips[kClassBits];
    for (unsigned plane = 0; plane < kClassBits; ++plane)
      flips[plane] = uint64_t{class_ >> plane & 1U} - 1;
    for (size_t i = 0; i < size; ++i) {
      uint64_t mask = ~uint64_t{0};
#pragma GCC unroll 4
      for (unsigned plane = 0; plane < kClassBits; ++plane)
        mask &= planes_[plane * words + first + i] ^ flips[plane];
      masks[i] = mask;
    }
    for (size_t i = size; i < kStretch; ++i) masks[i] = 0;
    if (first + size == words && count_ % kWord != 0)
      masks[size - 1] &= (uint64_t{1} << count_ % kWord) - 1;
    count_ranks();
    return size;
  }

  uint64_t masks[kStretch]{};
  uint16_t ranks[kStretch]{};  // How many members of the stretch come before each word.
  uint64_t begin = 0;          // How many come before the stretch,
  uint64_t end = 0;            // and before its end.

 private:
  // One multiplication adds up the counts of four words.
  void count_ranks() {
    constexpr uint64_t kInEachQuarter = 0x0001000100010001;
    for (size_t i = 0; i < kStretch; ++i) ranks[i] = __builtin_popcountll(masks[i]);
    uint64_t so_far = 0;
    for (size_t i = 0; i < kStretch; i += 4) {
      uint64_t counts = 0;
      __builtin_memcpy(&counts, ranks + i, sizeof counts);
      const uint64_t sums = counts * kInEachQuarter;
      const uint64_t before = so_far + (sums << 16U);
      __builtin_memcpy(ranks + i, &before, sizeof before);
      so_far += (sums >> 48U) * kInEachQuarter;
    }
    begin = end;
    end += so_far >> 48U;
  }

  const uint64_t* __restrict planes_;
  size_t count_;
  unsigned class_;
};

size_t find_changed(const uint64_t* planes, size_t count, unsigned of_class,
                    const uint64_t* changed, uint32_t* positions, uint32_t* gaps) {
  Members members(planes, count, of_class);
  size_t found = 0;
  uint32_t next_rank = 0;  // Of the member after the last change.
  for (size_t first = 0; first < words_for(count); first += Members::kStretch) {
    uint8_t is_hit[Members::kStretch]{};  // Most words have no change of this class.
    const size_t size = members.load(first);
    for (size_t i = 0; i < size; ++i)
      is_hit[i] = (members.masks[i] & changed[first + i]) != 0 ? 0xFF : 0;
    for (size_t group = 0; group < size; group += kWord) {
      for (uint64_t hits = highest_bits(is_hit + group); hits != 0; hits &= hits - 1) {
        const size_t word = group + __builtin_ctzll(hits);
        const uint64_t all = members.masks[word];
        for (uint64_t left = all & changed[first + word]; left != 0; left &= left - 1, ++found) {
          const uint32_t rank =
              members.begin + members.ranks[word] + __builtin_popcountll(all & ~left & (left - 1));
          positions[found] = (first + word) * kWord + __builtin_ctzll(left);
          gaps[found] = rank - next_rank;
          next_rank = rank + 1;
        }
      }
    }
  }
  return found;
}

bool locate_gaps(const uint64_t* planes, size_t count, unsigned of_class, uint32_t* gaps,
                 size_t gap_count) {
  Members members(planes, count, of_class);
  size_t done = 0;
  uint64_t next_rank = 0;
  for (size_t first = 0; done < gap_count && first < words_for(count); first += Members::kStretch) {
    members.load(first);
    uint16_t every_16th[16];
    for (size_t i = 0; i < 16; ++i) every_16th[i] = members.ranks[16 * i];
    for (; done < gap_count && next_rank + gaps[done] < members.end; ++done) {
      next_rank += gaps[done];
      const auto rank = static_cast<uint16_t>(next_rank++ - members.begin);
      const size_t group = 16 * (count_up_to(every_16th, rank) - 1);
      const size_t word = group + count_up_to(members.ranks + group, rank) - 1;
      gaps[done] =
          (first + word) * kWord + position_of(members.masks[word], rank - members.ranks[word]);
    }
  }
  return done == gap_count;
}

}  // namespace

// The build names the kernel, and picks the instruction set to match.
constinit const DeltaKernel TORCHCAIRN_KERNEL = {overwrite, put_back, classify, find_changed,
                                                 locate_gaps};

}  // namespace torchcairn
