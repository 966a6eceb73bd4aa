// From a word of codes to their values, for a number of bits that is known when compiling.
#pragma once

#include "elements.h"

namespace jaxq {
namespace {

// Word `i` of a unit. It has the codes from `first` to `last`, counting those that end in it.
template <int Bits>
struct Word {
  Words bits, previous;
  int i, first = 32 * i / Bits, last = 32 * (i + 1) / Bits;

  // At the top of each lane, above arbitrary bits.
  JAXQ_INLINE Words Top(int code) const {
    const int end = (code + 1) * Bits - 32 * i;
    return end < Bits ? bits << (32 - end) | previous >> end : bits << (32 - end);
  }
};

// Each of these calls use(code, values / unit) on a word's codes.
template <int Bits>
struct SignedCodes {
  explicit SignedCodes(const Element&) {}
  template <class Use>
  JAXQ_INLINE void operator()(const Word<Bits>& word, Use use) const {
    JAXQ_UNROLL for (int j = word.first; j < word.last; ++j) {
      use(j, ToFloats(word.Top(j) & ~0u << (32 - Bits)));
    }
  }
  static constexpr float unit = 1.f / (1u << (32 - Bits));
};

template <int Bits>
struct TableCodes {
  explicit TableCodes(const Element& element) : values(element) {}
  template <class Use>
  JAXQ_INLINE void operator()(const Word<Bits>& word, Use use) const {
    JAXQ_UNROLL for (int j = word.first; j < word.last; ++j) {
      const int start = j * Bits - 32 * word.i;
      use(j, values(start < 0 ? word.Top(j) >> (32 - Bits) : word.bits >> start));
    }
  }
  TableValues<false> values;
  static constexpr float unit = 1;
};

// Moved into a float16, a code is widened by one instruction, subnormals too.
template <int Bits>
struct FloatCodes {
  explicit FloatCodes(const Element& element)
      : shift(6 + element.mantissa_bits - Bits),
        fields(0x00010001u * (0x8000 | ((1 << (Bits - 1)) - 1) << (10 - element.mantissa_bits))),
        nan(element.specials == Specials::kAllOnes ? 0x80808080 : 0),
        unit(1 << (15 - element.bias)) {}
  template <class Use>
  JAXQ_INLINE void operator()(const Word<Bits>& word, Use use) const {
    using Halves = std::int16_t __attribute__((vector_size(sizeof(Words))));
    auto widen = [&](Words pairs, Floats(&values)[2]) __attribute__((always_inline)) {
      SplitFloat16((Words)((Halves)pairs >> shift) & fields, values);
    };
    Floats values[2];
    if constexpr (Bits == 8) {
      const Words is_nan = (Words)((((word.bits & 0x7F7F7F7F) + 0x01010101) & nan) != 0);
      widen(word.bits << 8, values);
      use(word.first, values[0]), use(word.first + 2, values[1]);
      widen(word.bits, values);
      use(word.first + 1, values[0]), use(word.first + 3, (Floats)((Words)values[1] | is_nan));
    } else {
      JAXQ_UNROLL for (int j = word.first; j < word.last; j += 2) {
        const bool is_pair = j + 1 < word.last;
        widen(word.Top(j) >> 16 | (is_pair ? word.Top(j + 1) & 0xFFFF0000 : Words{}), values);
        use(j, values[0]);
        if (is_pair) use(j + 1, values[1]);
      }
    }
  }
  int shift;
  std::uint32_t fields, nan;
  float unit;
};

#ifdef JAXQ_AVX2  // which looks up 16 bytes quickly, but not 16 floats

// For a table that has a `step`.
struct ByteTableCodes {
  explicit ByteTableCodes(const Element& element)
      : table((__m256i)Repeated(element.bytes)), unit(0x1p-24f * element.step) {}
  template <class Use>
  JAXQ_INLINE void operator()(const Word<4>& word, Use use) const {
    JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const __m256i bytes =
          _mm256_shuffle_epi8(table, (__m256i)(word.bits >> 4 * odd & 0x0F0F0F0F));
      auto to_top = [bytes](std::uint32_t j) __attribute__((always_inline)) {
        const Words from = (Words{0, 4, 8, 12, 0, 4, 8, 12} + j) << 24 | 0x808080;
        return (Words)_mm256_shuffle_epi8(bytes, (__m256i)from);
      };
      const Words tops[] = {(Words)bytes << 24, to_top(1), to_top(2), (Words)bytes & 0xFF000000};
      JAXQ_UNROLL for (int j = 0; j < 4; ++j) use(word.first + 2 * j + odd, ToFloats(tops[j]));
    }
  }
  __m256i table;
  float unit;
};

// For any table: each of a float's four bytes is looked up.
struct PlaneTableCodes {
  explicit PlaneTableCodes(const Element& element) {
    std::uint8_t bytes[4][32];
    for (int i = 0; i < 128; ++i) {
      bytes[i % 4][i / 4] = reinterpret_cast<const std::uint8_t*>(element.table)[i % 64];
    }
    std::memcpy(planes, bytes, sizeof planes);
  }
  template <class Use>
  JAXQ_INLINE void operator()(const Word<4>& word, Use use) const {
    // Interleaving the planes transposes the bytes of four words, so this transposes them first.
    const Words order = Words{0, 1, 2, 3, 0, 1, 2, 3} * 0x01010101 + 0x0C080400;
    const Words codes = (Words)_mm256_shuffle_epi8((__m256i)word.bits, (__m256i)order);
    JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
      Words v[4];
      JAXQ_UNROLL for (int j = 0; j < 4; ++j) {
        v[j] = (Words)_mm256_shuffle_epi8(planes[j], (__m256i)(codes >> 4 * odd & 0x0F0F0F0F));
      }
      Interleave(v);
      JAXQ_UNROLL for (int j = 0; j < 4; ++j) use(word.first + 2 * j + odd, (Floats)v[j]);
    }
  }
  __m256i planes[4];
  static constexpr float unit = 1;
};

// Builds bfloat16 a byte at a time. A lookup normalizes subnormals, in a wider exponent.
template <int Bits>
struct ByteFloatCodes {
  static bool Fits(const Element& element) {
    return element.mantissa_bits <= 3 && element.specials != Specials::kIeee;
  }
  explicit ByteFloatCodes(const Element& element)
      : mantissa_bits(element.mantissa_bits),
        high_mask(0x01010101u * (0xFF >> (mantissa_bits + 1))),
        low_mask(0x01010101u * (0xFF << (7 - mantissa_bits) & 0xFF)),
        nan(element.specials == Specials::kAllOnes ? 0x7F : 0xFF),
        unit(__builtin_ldexpf(
            1, 127 - 2 * kRebias - (kRaise >> element.mantissa_bits) - element.bias)) {
    std::int8_t bytes[32];
    for (int i = 0; i < 32; ++i) {
      int mantissa = i % 16, raise = mantissa ? kRaise : 0;
      for (; mantissa && !(mantissa >> mantissa_bits); mantissa *= 2) raise -= 1 << mantissa_bits;
      bytes[i] = mantissa + raise - i % 16;
    }
    changes = Load<__m256i>(bytes);
  }
  template <class Use>
  JAXQ_INLINE void operator()(const Word<Bits>& word, Use use) const {
    JAXQ_UNROLL for (int j = word.first / 4 * 4; j < word.last / 4 * 4; j += 4) {
      Words codes = word.bits;
      if constexpr (Bits == 6) {
        const int start = 6 * j - 32 * word.i;
        codes = start < 0 ? word.previous >> (32 + start) | codes << -start : codes >> start;
        codes = (Words)_mm256_blend_epi16((__m256i)codes, (__m256i)(codes << 4), 0xAA);
        codes = (codes & 0x003F003F) | (codes << 2 & 0x3F003F00);
      }
      // Unpacking below takes two codes of each lane from each half.
      const Words order = Words{0, 8, 2, 10, 0, 8, 2, 10} * 0x01010101 + 0x05040100;
      codes = (Words)_mm256_shuffle_epi8((__m256i)codes, (__m256i)order);
      const __m256i magnitude = (__m256i)(codes & 0x01010101 * ((1 << (Bits - 1)) - 1));
      const __m256i index = _mm256_min_epu8(magnitude, _mm256_set1_epi8(15));
      const Words raised = (Words)_mm256_add_epi8(magnitude, _mm256_shuffle_epi8(changes, index));
      const Words shift = Words{} + (mantissa_bits + 1);
      Words high = (raised >> shift & high_mask) | (codes << (8 - Bits) & 0x80808080);
      high += (Words)_mm256_sign_epi8(_mm256_set1_epi8(kRebias), magnitude);
      if (Bits == 8) high |= (Words)_mm256_cmpeq_epi8(magnitude, _mm256_set1_epi8(nan));
      const __m256i low = (__m256i)(raised << (8 - shift) & low_mask);
      const Words pairs[] = {(Words)_mm256_unpacklo_epi8(low, (__m256i)high),
                             (Words)_mm256_unpackhi_epi8(low, (__m256i)high)};
      JAXQ_UNROLL for (int i = 0; i < 4; ++i) {
        use(j + i, (Floats)(i % 2 ? pairs[i / 2] & 0xFFFF0000 : pairs[i / 2] << 16));
      }
    }
  }
  static constexpr int kRaise = 32, kRebias = 48;
  std::uint32_t mantissa_bits, high_mask, low_mask, nan;
  float unit;
  __m256i changes;
};

#endif

}  // namespace
}  // namespace jaxq
