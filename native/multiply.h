// The native product, apart from XLA so that it can be tested under sanitizers and emulators.
#pragma once

#include <vector>

#include "parallel.h"
#include "product.h"

namespace jaxq {

// The order of these names, of the enums' values and of `Options` is that in _kernels/native.py.
enum class InstructionSet { kPortable, kAvx2, kAvx512, kAvx512Vnni, kNeon };

// Null if this machine does not have the set.
const Kernels* KernelsFor(InstructionSet set);

// Whether AVX-512 has BF16 dots here, and they are faster than multiplying floats.
bool HasFastBfloat16Dots();

struct Array {
  Type type;
  Index shape[3];
  void* data;
  Index size() const { return shape[0] * shape[1] * shape[2]; }
};

// An operand that is absent is empty.
struct Operands {
  Array x;                                 // [batch, rows, inputs], float32 or int8
  Array x_scale, x_zero_point;             // [batch, rows, groups], for int8
  Array codes, scale, zero_point, offset;  // [stack, ...], a QArray's leaves
  Array tensor_scale, index;               // [batch, 1, 1]. An index outside the stack gives NaN
  Array table;                             // [batch, 1, entries], in the place of a fixed one
  Array y;                                 // [batch, rows, outputs]
};

struct Options {
  Index instruction_set;
  Index kind, bits, mantissa_bits, bias, specials, fraction_bits, twice_center;
  Index stride, stream_axis, contracted_axis, block, channel_block;
  Index byte_scale, rounding;
  Index group;          // for an integer product: how many inputs share a scale on both sides
  Index x_block;        // if not 0, float32 `x` is quantized to int8 in blocks of this many
  Index bfloat16_dots;  // whether `x` holds bfloat16 values, and the weight may be rounded to them
};

// The i-th along the first axis, or null if the array is absent.
template <class T>
T* Matrix(const Array& array, Index i) {
  if (!array.size()) return nullptr;
  const Index bytes = i * array.shape[1] * array.shape[2] * SizeOf(array.type);
  return reinterpret_cast<T*>(static_cast<char*>(array.data) + bytes);
}

inline bool IsInteger(const Operands& a, const Options& o) {
  return a.x.type == Type::kS8 || o.x_block;
}

// Says what is wrong with the operands, or returns null.
const char* Check(const Operands& operands, const Options& options, Index table_size);

// For products that `Check` has passed, and that share their activations. Each gets the bits that
// it would alone. It may throw std::bad_alloc.
void Multiply(const std::vector<Operands>& products, const Options& options, const float* table,
              const Pool& pool);

}  // namespace jaxq
