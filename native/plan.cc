#include "plan.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

namespace jaxq {
namespace {

// The work that is worth another thread, and that which is worth a second task for one.
constexpr Index kSmallTask = 128 << 10, kLargeTask = 4 << 20;
// A task's sums stay in the L2 cache.
constexpr Index kMostRows = 256, kMostSums = 32 << 10;
constexpr Index kMostParts = 8, kTasksPerThread = 4;
// GEMV decodes the weight again for each row, so with more rows a panel is faster.
constexpr Index kGemvRows = 2;

Leaf LeafOf(const Array& array) { return {nullptr, array.shape[1], array.shape[2], array.type}; }

Element ElementOf(const Options& o, const float* table) {
  Element element{Kind(o.kind), int(o.bits), 0, 0, Specials::kNone, {}, nullptr, 0, {}};
  if (element.kind == Kind::kFloat) {
    element.mantissa_bits = o.mantissa_bits, element.bias = o.bias;
    element.specials = Specials(o.specials);
  }
  const int sign = element.kind == Kind::kSigned ? 1 << (o.bits - 1) : 0;
  for (int i = 0; i < 16; ++i) element.table[i] = ((i & ((1 << o.bits) - 1)) ^ sign) - sign;
  if (element.kind == Kind::kTable || element.kind == Kind::kTwiceFp4) element.SetTable(table);
  return element;
}

// GEMV scales after it sums, which needs activations far from both ends of float32's range.
bool AreModerate(const float* x, Index rows, Index length) {
  for (Index r = 0; r < rows; ++r, x += length) {
    std::int32_t bits = 0, entry;
    for (Index k = 0; k < length; ++k) {
      std::memcpy(&entry, x + k, sizeof entry);
      bits = std::max(bits, entry & 0x7FFFFFFF);
    }
    if (bits && std::abs((bits >> 23) - 127) > 60) return false;
  }
  return true;
}

// How many codes GEMV would scale at a time, or 0 if it does not take the product.
Index GemvUnit(const Operands& a, const Options& o) {
  const auto [batch, rows, inputs] = a.x.shape;
  auto suits = [&, inputs = inputs](Index unit) {
    return (o.block >= inputs || o.block % unit == 0) && (o.group >= inputs || o.group % unit == 0);
  };
  const Kind kind = Kind(o.kind);
  const Index unit = o.bits == 6 || o.bits == 8 || (o.bits == 4 && !suits(32)) ? 16 : 32;
  if (rows > kGemvRows || o.stream_axis != o.contracted_axis || o.stride != o.bits ||
      !suits(unit)) {
    return 0;
  }
  if (IsInteger(a, o)) return o.bits % 4 == 0 && !a.x_zero_point.size() ? unit : 0;

  bool decodes = o.bits != 1;
  if (kind == Kind::kTable) decodes = o.bits == 4;
  if (kind == Kind::kFloat) {  // it must fit a float16
    const Index exponent_bits = o.bits - 1 - o.mantissa_bits;
    const Specials specials = Specials(o.specials);
    const bool is_finite =
        specials == Specials::kNone || (specials == Specials::kAllOnes && o.bits == 8);
    decodes &= o.bits % 2 == 0 && o.bias <= 15 &&
               (exponent_bits == 5 ? specials == Specials::kIeee : exponent_bits < 5 && is_finite);
  }
  if (kind == Kind::kTable || kind == Kind::kFloat) {
    decodes &= !a.zero_point.size() && !a.offset.size() && !o.twice_center;
  }
  if (Type(o.rounding) != Type::kF32) {
    decodes &= Type(o.rounding) == Type::kBF16 && !a.offset.size();
  }
  return decodes && AreModerate(Matrix<float>(a.x, 0), batch * rows, inputs) ? unit : 0;
}

// In weights times rows. Decoding costs about two rows.
Index WorkOf(const Operands& a) { return a.x.shape[2] * a.y.shape[2] * (a.x.shape[1] + 2); }

// Whether product `b` has the same weight as the one before.
bool Repeats(const Operands& a, Index b) {
  for (const Array* each : {&a.index, &a.tensor_scale, &a.table}) {
    const Index bytes = each->shape[2] * SizeOf(each->type);
    if (each->size() && std::memcmp(Matrix<char>(*each, b), Matrix<char>(*each, b - 1), bytes)) {
      return false;
    }
  }
  return true;
}

bool IsZero(const Array& x, Index row) {
  const float* first = Matrix<float>(x, 0) + row * x.shape[2];
  return std::all_of(first, first + x.shape[2], [](float value) { return value == 0; });
}

}  // namespace

void Element::SetTable(const float* values) {
  entries = values, step = 0;
  float peak = 0;
  for (int i = 0; i < 16; ++i) {
    table[i] = values[i & ((1 << bits) - 1)], peak = std::max(peak, std::abs(table[i]));
  }
  for (float each : {0.5f, peak / 127}) {
    bool fits = bits <= 4 && 0x1p-20f < each && each < 0x1p20f && peak <= 127 * each;
    for (int i = 0; i < 16 && fits; ++i) {
      bytes[i] = std::isnan(table[i]) ? 0 : int(table[i] / each + std::copysign(0.5f, table[i]));
      fits = bytes[i] * each == table[i];
    }
    if (!fits) continue;
    step = each;
    return;
  }
}

bool UsesBfloat16Dots(const Operands& a, const Options& o) {
  return o.bfloat16_dots && a.x.shape[1] > kFewRows;
}

bool HasIntegerWeights(const Operands& a, const Options& o, const float* table) {
  if (Kind(o.kind) != Kind::kTable) return true;
  for (Index b = 0; b < std::max<Index>(a.table.shape[0], 1); ++b) {
    if (!ElementOf(o, a.table.size() ? Matrix<float>(a.table, b) : table).step) return false;
  }
  return true;
}

std::vector<Run> RunsOf(const Operands& a) {
  const Index batch = a.x.shape[0], rows = a.x.shape[1];
  const bool is_ragged = a.index.size() && batch > 1;
  std::vector<Run> runs;
  for (Index b = 0; b < batch; ++b) {
    const bool joins = is_ragged && b && Repeats(a, b);
    if (!joins || runs.back().computed.size() + rows > kMostRows)
      runs.push_back({b, {b * rows, 0}, 0});
    runs.back().end = runs.back().computed.last = (b + 1) * rows;
  }
  for (Run& run : runs) {
    Range& own = run.computed;
    if (!is_ragged || a.x.type != Type::kF32 || !IsZero(a.x, own.last - 1)) continue;
    while (own.size() > 1 && IsZero(a.x, own.last - 2)) --own.last;
  }
  return runs;
}

Task CommonPart(const Operands& a, const Options& o, const float* table) {
  Task task{};
  Weight& w = task.weight;
  task.contracts_stream = o.stream_axis == o.contracted_axis;
  w.element = ElementOf(o, a.table.size() ? Matrix<float>(a.table, 0) : table);
  w.stride = o.stride;
  w.length = (task.contracts_stream ? a.x : a.y).shape[2];
  w.channels = (task.contracts_stream ? a.y : a.x).shape[2];
  w.channels_are_columns = o.stream_axis == 0;
  w.block = o.block, w.channel_block = o.channel_block;
  w.codes = LeafOf(a.codes), w.scale = LeafOf(a.scale);
  w.zero_point = LeafOf(a.zero_point), w.offset = LeafOf(a.offset);
  if (w.scale.type == Type::kU8) w.scale.type = Type(o.byte_scale);
  w.center = o.twice_center / 2.f, w.factor = 1.f / (1 << o.fraction_bits);
  w.rounding = UsesBfloat16Dots(a, o) ? Type::kBF16 : Type(o.rounding), task.unit = GemvUnit(a, o);

  // A panel must fit the L1 cache, and so must the scales that GEMV transposes.
  const bool reads_across = a.x.shape[1] <= kFewRows && w.channels_are_columns;
  task.depth = reads_across ? 128 : task.unit ? 4096 : IsInteger(a, o) ? 512 : 128;
  return task;
}

Cuts CutsFor(const Operands& a, const Options& o, Index depth, Index threads) {
  const auto [batch, rows, inputs] = a.x.shape;
  const Index outputs = a.y.shape[2], strips = CeilDiv(outputs, kAlignment);
  const Index small = std::max<Index>(WorkOf(a) / kSmallTask, 1), large = WorkOf(a) / kLargeTask;
  Cuts cuts{1, 1, CeilDiv(rows, kMostRows)};
  // Split-K lets each thread read memory in order. It changes the order of the sum, so it may
  // depend on the shapes alone.
  if (rows <= kFewRows && o.contracted_axis == 0) {
    const Index most = std::min({small, std::clamp<Index>(large, 2, kMostParts), inputs / depth});
    while (2 * cuts.parts <= most) cuts.parts *= 2;
  }
  // More tasks than threads even out the load, but each one starts with cold caches.
  const Index each = std::clamp<Index>(batch * large / threads, 1, kTasksPerThread);
  const Index wanted = std::min(small, CeilDiv(each * threads, batch));
  const Index to_fit = CeilDiv(CeilDiv(rows, cuts.bands) * outputs, kMostSums);
  cuts.columns = std::min(std::max(wanted / (cuts.parts * cuts.bands), to_fit), strips);
  if (cuts.columns * cuts.parts < std::min(wanted, threads)) {
    cuts.bands = std::max(cuts.bands, std::min(rows / (2 * kFewRows), threads / cuts.columns));
  }
  return cuts;
}

Index WorkersFor(const std::vector<Operands>& products, Index threads) {
  Index work = 0;
  for (const Operands& a : products) work += a.x.shape[0] * WorkOf(a);
  return std::min(threads, 1 + work / kSmallTask);
}

}  // namespace jaxq
