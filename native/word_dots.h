// For GEMV: each channel's word of codes times the activations that belong to it.
//
// A dot covers a unit of kCodes codes in kWords words, and they share a scale. Its `Add` takes
// word `i` and the one before, and `Finish` adds the scaled sum to the result.
#pragma once

#include "integer_product.h"

namespace jaxq {
namespace {

// A unit's grids, for one strip. Those that the weight lacks are not read.
struct UnitGrids {
  const Strip<Floats>*scale, *zero_point, *offset;
};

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

// For a table of bytes times one step, as FP4's is, and most learned ones.
struct ByteTableCodes {
  // Or 0 if it has none.
  static float StepOf(const Element& element) {
    float peak = 0;
    for (float value : element.table) peak = __builtin_fmaxf(peak, __builtin_fabsf(value));
    const float steps[] = {0.5f, peak / 127};
    for (float step : steps) {
      bool fits = 0x1p-20f < step && step < 0x1p20f && peak <= 127 * step;
      for (float value : element.table) fits &= __builtin_rintf(value / step) * step == value;
      if (fits) return step;
    }
    return 0;
  }
  explicit ByteTableCodes(const Element& element) {
    const float step = StepOf(element);
    std::int8_t bytes[32];
    for (int i = 0; i < 32; ++i) bytes[i] = __builtin_rintf(element.table[i % 16] / step);
    table = Load<__m256i>(bytes), unit = 0x1p-24f * step;
  }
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

// Shifted is for integers that are unsigned, or have zero points or offsets. With Rounds, each
// weight is scaled and rounded to bfloat16 first, so the codes' unit must be a power of two.
template <class Codes, int Bits, int Count, bool Rounds, bool Shifted = false>
class FloatDot {
 public:
  static constexpr int kCodes = Count, kWords = Bits * Count / 32;
  static constexpr bool kIgnoresLaneOrder = !Shifted && !Rounds;

  explicit FloatDot(const Task& task)
      : codes_(task.weight.element), rows_(task.x), length_(task.weight.length) {
    const Weight& w = task.weight;
    const bool flips = w.element.kind == Kind::kUnsigned;
    flips_ = flips ? ~0u : 0, center_ = w.center - (flips ? 1 << (Bits - 1) : 0);
    has_zero_point_ = w.zero_point.data, has_offset_ = w.offset.data;
  }

  JAXQ_INLINE void Seek(Index row, Index k) { x_ = rows_ + row * length_ + k; }

  JAXQ_INLINE Words Add(Words sum, Words bits, Words previous, int i, const UnitGrids& grids,
                        int v) const {
    Floats zero_point = {}, partial[2] = {};
    if constexpr (Shifted) {
      bits ^= flips_ & SignBits(i), previous ^= flips_ & SignBits(i - 1);
      zero_point = ((has_zero_point_ ? grids.zero_point->v[v] : Floats{}) + center_) / Codes::unit;
    }
    int count = 0;  // two short chains, so that no word waits for the one before
    codes_(Word<Bits>{bits, previous, i}, [&](int j, Floats values) __attribute__((always_inline)) {
      if (Shifted) values -= zero_point;
      const Floats product =
          (Rounds ? SplitToBfloat16(values * grids.scale->v[v]) : values) * x_[j];
      partial[count % 2] = count < 2 ? product : partial[count % 2] + product;
      ++count;
    });
    return (Words)(i ? (Floats)sum + (partial[0] + partial[1]) : partial[0] + partial[1]);
  }

  JAXQ_INLINE Floats Finish(Floats y, Words sum, const UnitGrids& grids, int v) const {
    if (Rounds) return y + (Floats)sum * codes_.unit;
    y += (Floats)sum * codes_.unit * grids.scale->v[v];
    if (!Shifted || !has_offset_) return y;
    using Quad = float __attribute__((vector_size(16)));
    Quad total = {};
    JAXQ_UNROLL for (int j = 0; j < kCodes; j += 4) total += Load<Quad>(x_ + j);
    return y + (total[0] + total[1] + total[2] + total[3]) * grids.offset->v[v];
  }

 private:
  static constexpr std::uint32_t SignBits(int i) {
    std::uint64_t bits = 0;
    JAXQ_UNROLL for (int j = 0; j <= 32 / Bits; ++j) bits |= 1ull << j * Bits;
    return bits << (Bits - 1 - 32 * (i + Bits) % Bits);
  }

  Codes codes_;
  const float *rows_, *x_ = nullptr;
  Index length_;
  std::uint32_t flips_;
  float center_;
  bool has_zero_point_, has_offset_;
};

template <int Bits, int Count, bool Fp4 = false>
class IntegerDot {
 public:
  static constexpr int kCodes = Count, kWords = Bits * Count / 32;
  static constexpr bool kIgnoresLaneOrder = true;

  explicit IntegerDot(const Task& task)
      : rows_(task.integers),
        steps_(CeilDiv(task.weight.length, kCodes)),
        flip_(ByteForm(task.weight.element).flip * (Bits == 4 ? 0x11111111 : 0x01010101)),
        has_zero_point_(task.weight.zero_point.data) {}

  JAXQ_INLINE void Seek(Index row, Index k) {
    x_ = rows_.prepared + row * rows_.stride + k;
    step_ = rows_.steps[row * steps_ + std::uint64_t(k) / kCodes];
  }

  JAXQ_INLINE Words Add(Words sum, Words bits, Words, int i, const UnitGrids&, int) const {
    auto inputs = [this](int quad) { return Words{} + Load<std::uint32_t>(x_ + 4 * quad); };
    if constexpr (Bits == 8) return DotBytes<true>(sum, bits ^ flip_, inputs(i));
    if (!Fp4) bits ^= flip_;
    if (Fp4 && i == 0) sum = Words{} + step_.halves;
    JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Words codes = bits >> 4 * odd & 0x0F0F0F0F;
      sum = DotNibbles(sum, Fp4 ? Fp4Bytes(codes) : codes, inputs(2 * i + odd));
    }
    return sum;
  }

  JAXQ_INLINE Floats Finish(Floats y, Words sum, const UnitGrids& grids, int v) const {
    Words total = (Bits == 4 ? NibbleTotal(sum) : sum) + step_.start;
    if (!Fp4 && __builtin_expect(has_zero_point_, 0)) {
      total -= (Words) __builtin_convertvector(grids.zero_point->v[v], Ints) * step_.sum;
    }
    return y + ToFloats(total) * (grids.scale->v[v] * step_.scale);
  }

 private:
  IntegerRows rows_;
  Index steps_;
  std::uint32_t flip_;
  bool has_zero_point_;
  const std::int8_t* x_ = nullptr;
  Step step_ = {};
};

}  // namespace
}  // namespace jaxq
