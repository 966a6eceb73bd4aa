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

template <int Bits, int Count, Kind kKind = Kind::kSigned>
class IntegerDot {
 public:
  static constexpr int kCodes = Count, kWords = Bits * Count / 32;
  static constexpr bool kIgnoresLaneOrder = true;

  explicit IntegerDot(const Task& task)
      : table_(kIsSigned ? Repeated(task.weight.element.bytes) : BiasedTable(task.weight.element)),
        rows_(task.integers),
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
    if (!kIsFp4 && !kIsWide) bits ^= flip_;
    if (kIsFp4 && i == 0) sum = Words{} + step_.halves;
    JAXQ_UNROLL for (int odd = 0; odd < 2; ++odd) {
      const Words codes = bits >> 4 * odd & 0x0F0F0F0F, x = inputs(2 * i + odd);
      const Words w = kIsFp4 || kIsWide ? LookupBytes(table_, codes) : codes;
      sum = kIsSigned ? DotSignedBytes(sum, w, x)
            : kIsWide ? DotBytes<true>(sum, w, x)
                      : DotNibbles(sum, w, x);
    }
    return sum;
  }

  JAXQ_INLINE Floats Finish(Floats y, Words sum, const UnitGrids& grids, int v) const {
    Words total = (Bits == 4 && !kIsWide ? NibbleTotal(sum) : sum) + (kIsSigned ? 0 : step_.start);
    if (!kIsFp4 && !kIsWide && __builtin_expect(has_zero_point_, 0)) {
      total -= (Words) __builtin_convertvector(grids.zero_point->v[v], Ints) * step_.sum;
    }
    return y + ToFloats(total) * (grids.scale->v[v] * step_.scale);
  }

 private:
  static constexpr bool kIsFp4 = kKind == Kind::kTwiceFp4, kIsWide = kKind == Kind::kTable;
  static constexpr bool kIsSigned = kIsWide && kHasSignedDots;
  Words table_;
  IntegerRows rows_;
  Index steps_;
  std::uint32_t flip_;
  bool has_zero_point_;
  const std::int8_t* x_ = nullptr;
  Step step_ = {};
};

}  // namespace
}  // namespace jaxq
