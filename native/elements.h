// From codes to their values. A code is in the low bits of a lane, under arbitrary others.
#pragma once

#include <type_traits>

#include "product.h"
#include "simd.h"

namespace jaxq {
namespace {

template <bool Fast>
struct TableValues {
  explicit TableValues(const Element& element) { std::memcpy(table, element.table, sizeof table); }
  JAXQ_INLINE Floats operator()(Words codes) const {
    return Fast ? LookupFast(table, codes) : Lookup(table, codes);
  }
  Floats table[16 / kLanes];
};

struct LongTableValues {
  explicit LongTableValues(const Element& element)
      : entries(element.entries), mask((1u << element.bits) - 1) {}
  JAXQ_INLINE Floats operator()(Words codes) const {
    Floats values{};
    JAXQ_UNROLL for (int lane = 0; lane < kLanes; ++lane) values[lane] =
        entries[codes[lane] & mask];
    return values;
  }
  const float* entries;
  std::uint32_t mask;
};

template <bool Signed>
struct IntegerValues {
  explicit IntegerValues(const Element& element)
      : mask((1u << element.bits) - 1), sign(1u << (element.bits - 1)) {}
  JAXQ_INLINE Floats operator()(Words codes) const {
    return ToFloats(Signed ? ((codes & mask) ^ sign) - sign : codes & mask);
  }
  std::uint32_t mask, sign;
};

struct FloatValues {
  explicit FloatValues(const Element& element)
      : to_top(32 - element.bits),
        to_fields(23 - element.mantissa_bits),
        magnitude((1u << (element.bits - 1)) - 1),
        rebias(std::uint32_t(127 - element.bias) << 23) {
    if (element.specials == Specials::kIeee) {
      tested = special = magnitude >> element.mantissa_bits << element.mantissa_bits;
    } else if (element.specials == Specials::kAllOnes) {
      tested = special = magnitude;
    } else if (element.specials == Specials::kNegativeZero) {
      tested = 2 * magnitude + 1, special = magnitude + 1, fill = 0x7FC00000;
    }
  }
  JAXQ_INLINE Floats operator()(Words codes) const {
    Floats normal = (Floats)(((codes & magnitude) << to_fields) + rebias);
    // A subnormal was given a leading one. Taking that off gives less only for a subnormal.
    Floats smallest_normal = (Floats)(Words{} + (rebias + (1u << 23)));
    Words bits = (Words)Min(normal, 2 * normal - smallest_normal) | (codes << to_top & 0x80000000);
    return (Floats)((codes & tested) == special ? bits | fill : bits);
  }
  int to_top, to_fields;
  std::uint32_t magnitude, rebias, tested = 0, special = 1, fill = 0x7F800000;
};

template <class Use>
JAXQ_INLINE void WithValues(const Element& element, Use use) {
  if (element.bits <= kLookupBits) return use(TableValues<true>(element));
  switch (element.kind) {
    case Kind::kTable:
      if (element.bits > 4) return use(LongTableValues(element));
      return use(TableValues<kLookupBits == 4>(element));
    case Kind::kSigned:
      return use(IntegerValues<true>(element));
    case Kind::kUnsigned:
      return use(IntegerValues<false>(element));
    default:
      return use(FloatValues(element));
  }
}

// Calls use(size, convert), where `convert` makes floats of the first kLanes entries of a grid.
template <class Use>
JAXQ_INLINE void WithConversion(Type type, Use use) {
  constexpr std::integral_constant<int, 1> one;
  constexpr std::integral_constant<int, 2> two;
  constexpr std::integral_constant<int, 4> four;
  switch (type) {
    case Type::kF32:
      return use(four, [](Words v) { return (Floats)v; });
    case Type::kS32:
      return use(four, [](Words v) { return ToFloats(v); });
    case Type::kBF16:
      return use(two, [](Words v) { return (Floats)(WidenHalves(v) << 16); });
    case Type::kF16:
      return use(two, [](Words v) { return FromFloat16(v); });
    case Type::kE8M0:  // its lowest code is a subnormal, and its highest NaN
      return use(one, [](Words v) {
        const Ints bits = (Ints)WidenBytes(v) << 23, lowest = Ints{} + (1 << 22);
        const Floats power = (Floats)(bits > lowest ? bits : lowest);
        return power * 0 + power;
      });
    case Type::kE4M3:
      return use(one, [](Words v) {
        const Words fields = (Words)((Ints)(WidenBytes(v) << 24) >> 4) & 0x87F00000;
        return (Floats)(fields | (Words)(fields << 1 == 0x0FE00000)) * 0x1p120f;
      });
    default:
      return use(one, [sign = type == Type::kS8 ? 128u : 0u](Words v) {
        return ToFloats((WidenBytes(v) ^ sign) - sign);
      });
  }
}

// Veltkamp's splitting, which rounds ties to even. It gives NaN from about 2^112.
JAXQ_INLINE Floats SplitToBfloat16(Floats x) {
  x = Unfused(x);
  const Floats large = Unfused(x * 65537.f);
  return large + (x - large);
}

// To the nearest bfloat16 or float16, saturating.
JAXQ_INLINE Floats Rounded(Floats x, Type type) {
  const bool is_half = type == Type::kF16;
  const int dropped = is_half ? 13 : 16;
  Words magnitude = (Words)x & 0x7FFFFFFF;
  Floats size = Min((Floats)magnitude, Floats{} + (is_half ? 65504.f : 0x1.FEp127f));
  Words bits = (Words)size + ((1u << (dropped - 1)) - 1) + ((Words)size >> dropped & 1);
  bits = bits >> dropped << dropped;
  if (is_half) bits = size < 0x1p-14f ? (Words)((size + 0.5f) - 0.5f) : bits;
  return (Ints)magnitude >= 0x7F800000 ? x : (Floats)(bits | ((Words)x & 0x80000000));
}

}  // namespace
}  // namespace jaxq
