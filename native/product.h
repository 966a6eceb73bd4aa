// A checked product, as the kernels see it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxq {

using Index = std::int64_t;

constexpr Index CeilDiv(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index RoundUp(Index n, Index unit) { return CeilDiv(n, unit) * unit; }

// A task's outputs start at a multiple of this, so on a whole strip and a whole word.
constexpr Index kAlignment = 64;

// Up to this many rows, a product is limited by reading the weight.
constexpr Index kFewRows = 16;

// AVX2 can sum this many products with 4-bit weights in 16 bits.
constexpr Index kNibbleStep = 32;

enum class Type { kOther, kU8, kS8, kS32, kF16, kBF16, kF32, kE8M0, kE4M3 };

constexpr Index SizeOf(Type type) {
  if (type == Type::kS32 || type == Type::kF32) return 4;
  return type == Type::kF16 || type == Type::kBF16 ? 2 : 1;
}

// kTwiceFp4 is a table too, whose small bytes suit faster dots. It is for int8 activations only.
enum class Kind { kTable, kSigned, kUnsigned, kFloat, kTwiceFp4 };

// Which codes of a float element are not finite.
enum class Specials { kNone, kIeee, kAllOnes, kNegativeZero };

struct Element {
  Kind kind;
  int bits;
  int mantissa_bits;
  int bias;
  Specials specials;
  float table[16];       // repeated, so that the bits above a code do not matter
  const float* entries;  // the whole of a table that may be longer
  // FP4's table, and most learned ones of up to 16 entries, are bytes times a step. Else it is 0.
  float step;
  std::int8_t bytes[16];

  void SetTable(const float* values);
};

// Bytes, scales, zero points or offsets: a row-major matrix, or null.
struct Leaf {
  const std::uint8_t* data;
  Index rows, columns;
  Type type;
};

// Each channel of a weight is a stream of codes, low bits first. A vector's lanes are channels.
struct Weight {
  Element element;
  int stride;  // in bits, between codes
  Index length, channels;
  bool channels_are_columns;
  Index block, channel_block;
  Leaf codes, scale, zero_point, offset;
  float center;  // the zero point, where none is stored
  float factor;  // on every scale
  Type rounding;
};

// A stretch of one row of integer activations, in which no scale changes on either side.
struct Step {
  float scale;
  std::uint32_t zero_point;
  union {
    std::uint32_t sum;     // of the values less their zero point
    std::uint32_t halves;  // for FP4, which has no zero points: what DotNibbles starts from
  };
  std::uint32_t start;  // what is added to the product, if the weight stores no zero points
};

// Integer activations as given, and as `Kernels::prepare` lays them out.
struct IntegerRows {
  const std::int8_t* values;
  const float* scale;
  const std::int32_t* zero_point;
  Index group, step;
  std::int8_t* prepared;
  Index stride;
  Step* steps;
};

struct Range {
  Index first, last;
  constexpr Index size() const { return last - first; }
};

// One thread's share: some rows times a rectangle of the weight.
struct Task {
  Weight weight;
  bool contracts_stream;
  Range rows, stream, channels;
  Index depth;  // codes in a tile
  Index unit;   // codes that GEMV scales at a time, or 0 to use tiles alone
  const float* x;
  const std::uint32_t* pairs;  // or null: `x` in bfloat16, with rows padded to whole words
  IntegerRows integers;        // if there is no `x`
  float* y;
};

// What each instruction set provides.
struct Kernels {
  std::size_t (*scratch_bytes)(const Task&);
  void (*quantize)(const float* x, Index length, Index block, std::int8_t* values, float* scale);
  void (*prepare)(const Weight&, const IntegerRows&, Range rows);
  void (*run)(const Task&, void* scratch);
};

}  // namespace jaxq
