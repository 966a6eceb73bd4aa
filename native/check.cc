// Nothing that the caller says is trusted: a wrong shape must not become a wild read.
#include <initializer_list>

#include "multiply.h"

namespace jaxq {
namespace {

constexpr Index kLongest = Index{1} << 40;

bool Within(Index n, Index least, Index most) { return least <= n && n <= most; }

bool Is(const Array& array, std::initializer_list<Type> types, Index a, Index b, Index c) {
  for (Type type : types) {
    if (array.type == type)
      return array.shape[0] == a && array.shape[1] == b && array.shape[2] == c;
  }
  return false;
}

const char* CheckOptions(const Options& o) {
  if (!Within(o.instruction_set, 0, 4) || !KernelsFor(InstructionSet(o.instruction_set))) {
    return "this machine does not have the instruction set";
  }
  if (!Within(o.kind, 0, 4) || !Within(o.bits, 1, 8) || (o.stride != o.bits && o.stride != 8) ||
      !Within(o.fraction_bits, 0, 8) || !Within(o.twice_center, -256, 256)) {
    return "the element is unknown";
  }
  if (Kind(o.kind) == Kind::kFloat && !(o.bits > 4 && Within(o.mantissa_bits, 0, o.bits - 2) &&
                                        Within(o.bias, 0, 64) && Within(o.specials, 0, 3))) {
    return "the float element is unknown";
  }
  if (!Within(o.stream_axis, 0, 1) || !Within(o.contracted_axis, 0, 1))
    return "an axis is not 0 or 1";
  if (!Within(o.block, 1, kLongest) || !Within(o.channel_block, 1, kLongest)) {
    return "a block's extent is out of range";
  }
  if (!Within(o.byte_scale, Index(Type::kE8M0), Index(Type::kE4M3)) ||
      !Within(o.rounding, Index(Type::kF16), Index(Type::kF32))) {
    return "the type of the scales or of the weight is unknown";
  }
  if (!Within(o.bfloat16_dots, 0, 1) || (o.bfloat16_dots && (o.group || o.x_block))) {
    return "BF16 dots are only for float activations";
  }
  return nullptr;
}

const char* CheckIntegers(const Operands& a, const Options& o) {
  const auto [batch, rows, inputs] = a.x.shape;
  const bool is_plain = o.bits <= 4 && !a.zero_point.size() && !o.twice_center;
  if ((Kind(o.kind) == Kind::kTable && !is_plain) || Kind(o.kind) == Kind::kFloat ||
      o.twice_center % 2 || a.offset.size() || o.stream_axis != o.contracted_axis) {
    return "int8 activations need integer weights with no offset, packed along the inputs";
  }
  if (!Within(o.group, 1, kLongest) || o.group % 8 || (o.block < inputs && o.block % o.group)) {
    return "the group must be a multiple of 8 that divides the weight's block";
  }
  if (o.x_block) {
    const bool fits =
        Within(o.x_block, 1, inputs) && (o.x_block == inputs || o.x_block % o.group == 0);
    return fits && a.x.type == Type::kF32 && !a.x_scale.size() && !a.x_zero_point.size()
               ? nullptr
               : "activations to quantize must be float32 alone, in blocks of whole groups";
  }
  const Index groups = CeilDiv(inputs, o.group);
  if (!Is(a.x_scale, {Type::kF32}, batch, rows, groups) ||
      (a.x_zero_point.size() && !Is(a.x_zero_point, {Type::kS32}, batch, rows, groups))) {
    return "int8 activations need a float32 scale, and any int32 zero point, for each group";
  }
  return nullptr;
}

}  // namespace

const char* Check(const Operands& a, const Options& o, Index table_size) {
  if (const char* fault = CheckOptions(o)) return fault;
  const auto [batch, rows, inputs] = a.x.shape;
  const Index outputs = a.y.shape[2], stack = a.codes.shape[0];
  if (!a.x.size() || !a.y.size() || !stack) return "an operand is empty";
  if (a.x.type != Type::kF32 && a.x.type != Type::kS8) return "x must be float32 or int8";
  if (!Is(a.y, {Type::kF32}, batch, rows, outputs)) return "the result does not fit x";

  const bool contracts_stream = o.stream_axis == o.contracted_axis;
  const Index length = contracts_stream ? inputs : outputs;
  const Index channels = contracts_stream ? outputs : inputs;
  auto is_leaf = [&](const Array& leaf, std::initializer_list<Type> types, Index along,
                     Index across) {
    return o.stream_axis ? Is(leaf, types, stack, across, along)
                         : Is(leaf, types, stack, along, across);
  };
  auto is_grid = [&](const Array& grid, std::initializer_list<Type> types) {
    return is_leaf(grid, types, CeilDiv(length, o.block), CeilDiv(channels, o.channel_block));
  };
  if (!is_leaf(a.codes, {Type::kU8, Type::kS8}, CeilDiv(length * o.stride, 8), channels)) {
    return "the codes are not the bytes of an inputs x outputs matrix";
  }
  if (!is_grid(a.scale, {Type::kU8, Type::kF16, Type::kBF16, Type::kF32})) {
    return "the scales are not a grid of bytes or floats";
  }
  if (a.zero_point.size() &&
      (o.twice_center || !is_grid(a.zero_point, {Type::kU8, Type::kS8, Type::kS32}))) {
    return "the zero points are not a grid of integers, or come with a center";
  }
  if (a.offset.size() && !is_grid(a.offset, {Type::kF16, Type::kBF16, Type::kF32})) {
    return "the offsets are not a grid of floats";
  }
  if (a.tensor_scale.size() && !Is(a.tensor_scale, {Type::kF32}, batch, 1, 1)) {
    return "the tensor scales are not a float32 for each product";
  }
  const bool has_table =
      a.table.size() ? Is(a.table, {Type::kF32}, batch, 1, 1 << o.bits) : table_size == 1 << o.bits;
  const bool is_fp4 = Kind(o.kind) == Kind::kTwiceFp4;
  if (Kind(o.kind) == Kind::kTable ? !has_table : a.table.size() || (is_fp4 && !has_table)) {
    return "the table must have an entry for each code";
  }
  if (a.index.size() ? !Is(a.index, {Type::kS32}, batch, 1, 1) : stack != batch) {
    return "each product needs a matrix of its own, or an int32 index";
  }
  const bool is_shifted = a.zero_point.size() || o.twice_center;
  if (is_fp4 && (o.bits != 4 || is_shifted || !IsInteger(a, o))) {
    return "FP4 as integers has 4 bits and no zero point, and needs int8 activations";
  }
  return IsInteger(a, o) ? CheckIntegers(a, o) : nullptr;
}

}  // namespace jaxq
