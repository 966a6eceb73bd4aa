// A row or a few times the usual formats, straight from memory. Each unit is summed, then scaled.
#pragma once

#include "word_dots.h"

namespace jaxq {
namespace {

JAXQ_INLINE void Prefetch(const std::uint8_t* from, int bytes) {
  JAXQ_UNROLL for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(from + i, 0, 2);
}

// Cache lines that a later unit reads.
struct Ahead {
  const std::uint8_t* first;
  Index step;
};

// `pitch` is the bytes in a row of the codes.
template <class Dot>
JAXQ_INLINE void AddUnitOfColumns(const Dot& dot, const std::uint8_t* codes, Index pitch,
                                  Ahead ahead, const UnitGrids& grids, Strip<Floats>& y) {
  Words sum[kVectors] = {}, previous[kVectors] = {};
  JAXQ_UNROLL for (int i = 0; i < Dot::kWords; ++i, codes = Opaque(codes + 4 * pitch)) {
    Words words[4];
    JAXQ_UNROLL for (int r = 0; r < 4; ++r) words[r] = Load<Words>(codes + r * pitch);
    JAXQ_UNROLL for (unsigned line = 0; line < sizeof words / kCacheLine; ++line) {
      Prefetch(ahead.first, 1), ahead.first = Opaque(ahead.first + ahead.step);
    }
    Interleave(words);
    if (!Dot::kIgnoresLaneOrder) OrderLanes(words);
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      sum[v] = dot.Add(sum[v], words[v], previous[v], i, grids, v), previous[v] = words[v];
      Settle(sum[v]);
    }
  }
  if (Dot::kIgnoresLaneOrder) OrderLanes(sum);
  JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) y.v[v] = dot.Finish(y.v[v], sum[v], grids, v);
}

template <class Dot>
JAXQ_INLINE Words UnitOfRows(const Dot& dot, const std::uint8_t* codes, Index pitch,
                             const UnitGrids& grids, int v) {
  Words words[4], previous = {}, sum = {};
  LoadFourWords(codes, pitch, words);
  JAXQ_UNROLL for (int i = 0; i < Dot::kWords; ++i) {
    if (i == 4) LoadFourWords(codes + 4 * (Dot::kWords - 4), pitch, words);  // the unit's last four
    const Words word = words[i < 4 ? i : i + 4 - Dot::kWords];
    sum = dot.Add(sum, word, previous, i, grids, v), previous = word;
    Settle(sum);
  }
  return sum;
}

// Sweeps across the channels for each unit, which reads memory in order.
template <class Dot>
__attribute__((noinline)) void GemvAcross(const Task& task, Strip<Floats>* sums) {
  const Weight w = task.weight;
  const Index pitch = w.codes.columns, rows = task.rows.size();
  const Range channels = task.channels;
  const bool is_whole = channels.size() + kStrip > w.channels;
  Dot dot(task);
  Strip<Floats> scale, zero_point, offset;
  for (Index k = task.stream.first; k < task.stream.last; k += Dot::kCodes) {
    const std::uint8_t* band = w.codes.data + k * w.stride / 8 * pitch;
    const Index block = k / w.block;
    for (Index r = 0; r < rows; ++r) {
      dot.Seek(task.rows.first + r, k);
      Strip<Floats>* y = sums + r;
      for (Index c = channels.first; c < channels.last; c += kStrip, y += rows) {
        LoadGridStrip(w, w.scale, block, c, w.factor, scale);
        __builtin_prefetch(w.scale.data + ((block + 1) * pitch + c) * SizeOf(w.scale.type), 0, 2);
        if (w.zero_point.data) LoadGridStrip(w, w.zero_point, block, c, 1, zero_point);
        if (w.offset.data) LoadGridStrip(w, w.offset, block, c, 1, offset);
        // Each strip fetches a share of the next band, in memory order if the task has it all.
        const Index height = 4 * Dot::kWords, within = c & (kCacheLine - 1);
        const Ahead ahead =
            is_whole ? Ahead{band + height * (pitch + c), kCacheLine}
                     : Ahead{band + (height + height * within / kCacheLine) * pitch + c, pitch};
        AddUnitOfColumns(dot, band + c, pitch, ahead, {&scale, &zero_point, &offset}, *y);
      }
    }
  }
}

// Follows the streams of one strip after another.
template <class Dot>
__attribute__((noinline)) void GemvAlong(const Task& task, Tile tile, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  const Index pitch = w.codes.columns, rows = task.rows.size(), block = w.block;
  const Index scale_size = SizeOf(w.scale.type);
  Dot dot(task);
  for (Index c = task.channels.first; c < task.channels.last; c += kStrip, sums += rows) {
    for (Index first = task.stream.first; first < task.stream.last; first += task.depth) {
      const Index last = Least(first + task.depth, task.stream.last), byte = first * w.stride / 8;
      LoadGrids(w, {first, last}, c, tile);
      for (int v = 0; v < kVectors; ++v) {
        const Index channel = c + v * kLanes;
        const std::uint8_t* next_scales =
            w.scale.data +
            ((channel + kStrip) * w.scale.columns + tile.first_block * kLanes) * scale_size;
        for (Index r = 0; r < rows; ++r) {
          const std::uint8_t* codes = w.codes.data + channel * pitch + byte;
          const std::uint8_t* ahead = w.codes.data + (channel + kLanes) * pitch + byte * kLanes;
          Floats y = sums[r].v[v];
          for (Index k = first, b = 0, end = (tile.first_block + 1) * block; k < last;) {
            Prefetch(ahead, Dot::kWords * sizeof(Words));
            Prefetch(next_scales + b * kLanes * scale_size, 1);
            dot.Seek(task.rows.first + r, k);
            const UnitGrids grids{tile.scale + b, tile.zero_point + b, tile.offset + b};
            y = dot.Finish(y, UnitOfRows(dot, codes, pitch, grids, v), grids, v);
            codes += 4 * Dot::kWords, ahead += Dot::kWords * sizeof(Words);
            if ((k += Dot::kCodes) >= end) ++b, end += block;
          }
          sums[r].v[v] = y;
        }
      }
    }
  }
}

template <class Dot>
struct Tag {
  using Type = Dot;
};

template <int Bits, int Count, bool Rounds, class Use>
JAXQ_INLINE void WithFloatDot(const Weight& w, Use use) {
  if (w.element.kind == Kind::kFloat) {
    if constexpr (Bits > 4) {
#ifdef JAXQ_AVX2
      using Codes = ByteFloatCodes<Bits>;
      if (Codes::Fits(w.element)) return use(Tag<FloatDot<Codes, Bits, Count, Rounds>>{});
#endif
      use(Tag<FloatDot<FloatCodes<Bits>, Bits, Count, Rounds>>{});
    }
  } else if (w.element.kind == Kind::kUnsigned || w.zero_point.data || w.offset.data || w.center) {
    use(Tag<FloatDot<SignedCodes<Bits>, Bits, Count, Rounds, true>>{});
  } else if constexpr (Bits <= 4 && kLookupBits == 4) {
    use(Tag<FloatDot<TableCodes<Bits>, Bits, Count, Rounds>>{});
  } else {
    use(Tag<FloatDot<SignedCodes<Bits>, Bits, Count, Rounds>>{});
  }
}

template <int Count, bool Rounds, class Use>
JAXQ_INLINE void WithTableDot([[maybe_unused]] const Element& element, Use use) {
#ifdef JAXQ_AVX2
  if (Rounds ? element.step == 0.5f : element.step != 0) {
    return use(Tag<FloatDot<ByteTableCodes, 4, Count, Rounds>>{});
  }
  use(Tag<FloatDot<PlaneTableCodes, 4, Count, Rounds>>{});
#else
  use(Tag<FloatDot<TableCodes<4>, 4, Count, Rounds>>{});
#endif
}

template <bool Rounds, class Use>
JAXQ_INLINE void WithAnyFloatDot(const Weight& w, Index unit, Use use) {
  if (w.element.kind == Kind::kTable) {
    return unit == 32 ? WithTableDot<32, Rounds>(w.element, use)
                      : WithTableDot<16, Rounds>(w.element, use);
  }
  if (w.stride == 2) WithFloatDot<2, 32, Rounds>(w, use);
  if (w.stride == 3) WithFloatDot<3, 32, Rounds>(w, use);
  if (w.stride == 4 && unit == 16) WithFloatDot<4, 16, Rounds>(w, use);
  if (w.stride == 4 && unit == 32) WithFloatDot<4, 32, Rounds>(w, use);
  if (w.stride == 5) use(Tag<FloatDot<SignedCodes<5>, 5, 32, Rounds, true>>{});
  if (w.stride == 6) WithFloatDot<6, 16, Rounds>(w, use);
  if (w.stride == 7) use(Tag<FloatDot<SignedCodes<7>, 7, 32, Rounds, true>>{});
  if (w.stride == 8) WithFloatDot<8, 16, Rounds>(w, use);
}

// For a task of whole strips and units, in a format that `GemvUnit` accepts.
void Gemv(const Task& task, const Tile& tile, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  auto run = [&](auto tag) {
    using Dot = typename decltype(tag)::Type;
    w.channels_are_columns ? GemvAcross<Dot>(task, sums) : GemvAlong<Dot>(task, tile, sums);
  };
  auto on_nibbles = [&](auto kind) {
    task.unit == 32 ? run(Tag<IntegerDot<4, 32, kind>>{}) : run(Tag<IntegerDot<4, 16, kind>>{});
  };
  if (w.element.kind == Kind::kTwiceFp4) {
    on_nibbles(std::integral_constant<Kind, Kind::kTwiceFp4>{});
  } else if (!task.x && w.element.kind == Kind::kTable) {
    on_nibbles(std::integral_constant<Kind, Kind::kTable>{});
  } else if (!task.x && w.stride == 4) {
    on_nibbles(std::integral_constant<Kind, Kind::kSigned>{});
  } else if (!task.x) {
    run(Tag<IntegerDot<8, 16>>{});
  } else if (w.rounding == Type::kF32) {
    WithAnyFloatDot<false>(w, task.unit, run);
  } else {
    WithAnyFloatDot<true>(w, task.unit, run);
  }
}

}  // namespace
}  // namespace jaxq
