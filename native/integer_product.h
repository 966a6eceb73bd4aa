// Int8 activations times integer weights. Each step is summed exactly, then scaled.
#pragma once

#include "float_product.h"

namespace jaxq {
namespace {

// A weight goes into DotBytes as its value + bias. For an integer, that is its code ^ flip.
struct ByteForm {
  explicit ByteForm(const Element& element) {
    const std::uint32_t sign = 1u << (element.bits - 1);
    const bool wraps = kSignedBytes && element.bits == 8;
    bias = (element.kind == Kind::kSigned ? sign : 0) - (wraps ? sign : 0);
    flip = bias ? sign : 0;
    if (element.kind == Kind::kTwiceFp4) bias = 12;
    if (element.kind == Kind::kTable) bias = kSignedBytes ? 0 : 128;
  }
  std::uint32_t flip, bias;
};

bool IsTable(const Element& element) {
  return element.kind == Kind::kTable || element.kind == Kind::kTwiceFp4;
}

JAXQ_INLINE Words BiasedTable(const Element& element) {
  return (Words)((Bytes)Repeated(element.bytes) + std::uint8_t(ByteForm(element).bias));
}

// FP4's bytes would overflow the 16-bit sums of DotNibbles, so those start without the bias.
void MoveBiasToHalves([[maybe_unused]] const Weight& w, [[maybe_unused]] const std::int8_t* x,
                      [[maybe_unused]] Index count, Step& step) {
  step.halves = 0;
#ifdef JAXQ_DOTS_BY_PAIRS
  const std::int32_t bias = ByteForm(w.element).bias, in_high_half = w.stride == 4 ? 4 : 2;
  std::int32_t sum = 0, high = 0;
  for (int i = 0; i < count; ++i) sum += x[i], high += i & in_high_half ? x[i] : 0;
  step.halves = std::uint16_t(bias * (high - sum)) | std::uint32_t(-bias * high) << 16;
  step.start += bias * sum;
#endif
}

// Masks part a word of nibbles into its even and its odd codes, so inputs go in that order too.
JAXQ_INLINE std::uint64_t EvenBytesFirst(std::uint64_t bytes) {
  std::uint64_t change = (bytes ^ bytes >> 8) & 0x0000FF000000FF00;
  bytes ^= change | change << 8;
  change = (bytes ^ bytes >> 16) & 0x00000000FFFF0000;
  return bytes ^ (change | change << 16);
}

// The bits of `jaxq.quantize` for "int8", in which XLA takes subnormal inputs for zero.
void QuantizeRow(const float* __restrict x, Index length, Index block,
                 std::int8_t* __restrict values, float* scale) {
  constexpr std::int32_t kSmallestNormal = 0x00800000, kInfinity = 0x7F800000, kZero = 0x4B400000;
  for (Index first = 0; first < length; first += block, ++scale) {
    const Index last = Least(first + block, length);
    std::int32_t peak = 0;
    for (Index k = first; k < last; ++k) {
      const std::int32_t magnitude = Load<std::int32_t>(x + k) & 0x7FFFFFFF;
      peak = magnitude > peak ? magnitude : peak;
    }
    if (peak < kSmallestNormal || peak >= kInfinity) {
      *scale = peak < kSmallestNormal ? 0 : __builtin_nanf("");
      std::memset(values + first, 0, last - first);
      continue;
    }
    const float ideal = Load<float>(&peak) / 127, step = ideal < 0x1p-126f ? 0x1p-126f : ideal;
    *scale = step;
    for (Index k = first; k < last; ++k) {
      const float sum = x[k] / step + 0x1.8p23f;  // the adder rounds
      const std::int32_t is_normal = (Load<std::int32_t>(x + k) & kInfinity) != 0;
      values[k] = (Load<std::int32_t>(&sum) - kZero) & -is_normal;
    }
  }
}

void PrepareRows(const Weight& w, const IntegerRows& x, Range rows) {
  const Index length = w.length, groups = CeilDiv(length, x.group), steps = CeilDiv(length, x.step);
  const std::uint32_t zero_point = ByteForm(w.element).bias + std::int32_t(w.center);
  for (Index r = rows.first; r < rows.last; ++r) {
    std::int8_t* row = x.prepared + r * x.stride;
    std::memcpy(row, x.values + r * length, length);
    std::memset(row + length, 0, x.stride - length);
    Step* step = x.steps + r * steps;
    for (Index k = 0, group = r * groups; k < length; ++group) {
      for (const Index end = Least(k + x.group, length); k < end; k += x.step, ++step) {
        const Index count = Least(x.step, length - k);
        std::int32_t sum = 0;
        for (Index i = 0; i < count; ++i) sum += row[k + i];
        step->scale = x.scale[group];
        step->zero_point = x.zero_point ? x.zero_point[group] : 0;
        step->sum = sum - std::uint32_t(count) * step->zero_point;
        step->start = -zero_point * step->sum;
        if (w.element.kind == Kind::kTwiceFp4) MoveBiasToHalves(w, row + k, count, *step);
      }
    }
    for (Index k = 0; w.stride == 4 && k < x.stride; k += 8) {
      const std::uint64_t bytes = EvenBytesFirst(Load<std::uint64_t>(row + k));
      std::memcpy(row + k, &bytes, 8);
    }
  }
}

// Four codes in each word, a byte each. The depth is rounded up to 8.
void UnpackPanel(const Weight& w, const Tile& tile, Strip<Words>* panel) {
  const Index quads = 2 * CeilDiv(tile.stream.size(), 8);
  const std::uint32_t flip = ByteForm(w.element).flip * 0x01010101;
  const std::uint32_t mask = (1u << w.element.bits) - 1, masks = mask * 0x01010101;
  const Strip<Words>* words = tile.words;
  if (w.stride == 8) {
    for (Index i = 0; i < quads; ++i) {
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) panel[i].v[v] = (words[i].v[v] & masks) ^ flip;
    }
  } else if (w.stride == 4) {
    for (Index i = 0; i < quads; i += 2) {
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words word = words[i / 2].v[v];
        panel[i].v[v] = (word & masks) ^ flip, panel[i + 1].v[v] = (word >> 4 & masks) ^ flip;
      }
    }
  } else {
    CodeReader reader(tile, w.stride);
    for (Index i = 0; i < quads; ++i) {
      Words bytes[kVectors] = {}, codes[kVectors];
      JAXQ_UNROLL for (int place = 0; place < 32; place += 8) {
        reader.Read(codes);
        JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) bytes[v] |= (codes[v] & mask) << place;
      }
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) panel[i].v[v] = bytes[v] ^ flip;
    }
  }
  if (!IsTable(w.element)) return;
  const Words table = BiasedTable(w.element);
  for (Index i = 0; i < quads; ++i) {
    JAXQ_UNROLL for (Words& v : panel[i].v) v = LookupBytes(table, v);
  }
}

// The sum of each step's bytes, which the activations' zero points multiply.
void SumSteps(const Weight& w, const Tile& tile, Index step, const Strip<Words>* panel,
              Strip<Words>* totals) {
  for (Index k = 0, depth = tile.stream.size(); k < depth; ++totals) {
    Strip<Words> total = {};
    for (const Index end = Least(k + step, depth); k < end; k += 8) {
      std::uint64_t ones = 0x0101010101010101ull >> 8 * (8 - Least(8, end - k));
      if (w.stride == 4) ones = EvenBytesFirst(ones);
      JAXQ_UNROLL for (int i = 0; i < 2 * kVectors; ++i) {
        const Words half = Words{} + std::uint32_t(ones >> 32 * (i % 2));
        total.v[i / 2] = DotBytes<true>(total.v[i / 2], panel[k / 4 + i % 2].v[i / 2], half);
      }
    }
    *totals = total;
  }
}

// Takes 128 from each byte, for DotSignedBytes, unless one would be -128.
bool MakeSigned(const Tile& tile, Strip<Words>* panel) {
  const Index quads = 2 * CeilDiv(tile.stream.size(), 8);
  Words zeros = {};
  for (Index i = 0; i < quads; ++i) {
    JAXQ_UNROLL for (Words v : panel[i].v) zeros |= (Words)((Bytes)v == 0);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (zeros[lane]) return false;
  }
  for (Index i = 0; i < quads; ++i) {
    JAXQ_UNROLL for (Words& v : panel[i].v) v ^= 0x80808080;
  }
  return true;
}

// Of the weights. Nibbles and FP4 also need steps of at most kNibbleStep.
enum class Width { kNibbles, kFp4, kSevenBits, kBytes, kSignedBytes };

// `totals` is null if the activations have no zero points.
template <int Rows, Width kWidth>
__attribute__((noinline)) void AddIntegerRows(const Task& task, const Tile& tile, Index row,
                                              const Strip<Words>* panel, const Strip<Words>* totals,
                                              Strip<Floats>* sums) {
  const Weight& w = task.weight;
  const Index stride = task.integers.stride, size = task.integers.step;
  const Index steps = CeilDiv(w.length, size), depth = tile.stream.size(), block = w.block;
  const std::int8_t* x = task.integers.prepared + row * stride + tile.stream.first;
  const Step* step = task.integers.steps + row * steps + tile.stream.first / size;
  constexpr bool kIsFp4 = kWidth == Width::kFp4, kIsNibbles = kIsFp4 || kWidth == Width::kNibbles;
  const bool is_shifted = w.zero_point.data || totals;
  const Strip<Floats>* scales = tile.scale;
  Index b = 0, block_end = (tile.first_block + 1) * block - tile.stream.first;
  for (Index k = 0; k < depth; ++step) {
    if (k >= block_end) ++b, block_end += block;
    Words sum[Rows][kVectors];
    JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
      const Step& own = step[r * steps];
      std::uint32_t start = kIsFp4 ? own.halves : kIsNibbles ? 0 : own.start;
      if (kWidth == Width::kSignedBytes) {
        start += 128 * (own.sum + std::uint32_t(Least(size, depth - k)) * own.zero_point);
      }
      JAXQ_UNROLL for (Words& v : sum[r]) v = Words{} + start;
    }
    auto add_quad = [&](Index at) __attribute__((always_inline)) {
      JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
        const Words inputs = Words{} + Load<std::uint32_t>(x + r * stride + at);
        JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (kWidth == Width::kSignedBytes) {
            sum[r][v] = DotSignedBytes(sum[r][v], panel->v[v], inputs);
            continue;
          }
          sum[r][v] = kIsNibbles
                          ? DotNibbles(sum[r][v], panel->v[v], inputs)
                          : DotBytes<kWidth == Width::kBytes>(sum[r][v], panel->v[v], inputs);
          if (kIsNibbles) Settle(sum[r][v]);
        }
      }
      ++panel;
    };
    const Index end = Least(k + size, RoundUp(depth, 8));
    if (kIsNibbles && __builtin_expect(end - k == kNibbleStep, 1)) {
      JAXQ_UNROLL for (int i = 0; i < kNibbleStep; i += 4) add_quad(k + i);
      k = end;
    } else if (kIsFp4 && end - k == kNibbleStep / 2) {  // NVFP4's blocks
      JAXQ_UNROLL for (int i = 0; i < kNibbleStep / 2; i += 4) add_quad(k + i);
      k = end;
    } else {
      do add_quad(k);
      while ((k += 4) < end);
    }
    JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
      JAXQ_UNROLL for (Words& v : sum[r]) v =
          kIsNibbles ? NibbleTotal(v) + step[r * steps].start : v;
    }
    if (__builtin_expect(is_shifted, 0)) {
      JAXQ_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
        const int r = i / kVectors, v = i % kVectors;
        if (w.zero_point.data) {
          sum[r][v] -=
              (Words) __builtin_convertvector(tile.zero_point[b].v[v], Ints) * step[r * steps].sum;
        }
        if (totals) sum[r][v] -= totals->v[v] * step[r * steps].zero_point;
      }
      if (totals) ++totals;
    }
    JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
      const float scale = step[r * steps].scale;
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[r].v[v] += ToFloats(sum[r][v]) * (scales[b].v[v] * scale);
      }
    }
  }
}

void AddIntegerTile(const Task& task, const Tile& tile, Strip<Words>* panel, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  UnpackPanel(w, tile, panel);
  Strip<Words>* totals = task.integers.zero_point ? panel + task.depth / 4 : nullptr;
  if (totals) SumSteps(w, tile, task.integers.step, panel, totals);
  const bool is_wide = w.element.bits == 8 || w.element.kind == Kind::kTable;
  const bool is_signed = kHasSignedDots && is_wide && MakeSigned(tile, panel);
  ForRowBlocks<kIntegerRows>(task.rows.size(), [&](auto count, Index first) {
    auto add = AddIntegerRows<count, Width::kSevenBits>;
#ifdef JAXQ_DOTS_BY_PAIRS  // on the others, every width costs the same
    if (w.element.bits <= 4 && task.integers.step <= kNibbleStep) {
      add = AddIntegerRows<count, Width::kNibbles>;
    }
    if (w.element.kind == Kind::kTwiceFp4) add = AddIntegerRows<count, Width::kFp4>;
    if (is_wide) add = AddIntegerRows<count, Width::kBytes>;
#endif
    if (is_signed)
      add = AddIntegerRows < count, kHasSignedDots ? Width::kSignedBytes : Width::kSevenBits > ;
    add(task, tile, task.rows.first + first, panel, totals, sums + first);
  });
}

}  // namespace
}  // namespace jaxq
