// Float activations. Each weight is dequantized exactly, so products have the range of floats.
#pragma once

#include "tile.h"

namespace jaxq {
namespace {

// Calls use(k, v, weights) for each code of a tile and each vector of its strip.
template <bool Shifted, class Values, class Use>
JAXQ_INLINE void Decode(const Weight& w, const Tile& tile, const Values values, Use use) {
  CodeReader reader(tile, w.stride);
  const Index depth = tile.stream.size(), block = w.block;
  Index end = (tile.first_block + 1) * block - tile.stream.first;
  for (Index k = 0, b = 0; k < depth; ++b, end += block) {
    Floats scale[kVectors], zero_point[kVectors], offset[kVectors];
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      scale[v] = tile.scale[b].v[v];
      zero_point[v] = Shifted && w.zero_point.data ? tile.zero_point[b].v[v] : Floats{} + w.center;
      offset[v] = Shifted && w.offset.data ? tile.offset[b].v[v] : Floats{};
    }
    for (const Index last = Least(end, depth); k < last; ++k) {
      Words codes[kVectors];
      reader.Read(codes);
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats value = values(codes[v]);
        use(k, v, Shifted ? (value - zero_point[v]) * scale[v] + offset[v] : value * scale[v]);
      }
    }
  }
}

template <class Use>
JAXQ_INLINE void WithDecoder(const Weight& w, Use use) {
  WithValues(w.element, [&](auto values) {
    if (w.zero_point.data || w.offset.data || w.center != 0) return use(values, std::true_type{});
    use(values, std::false_type{});
  });
}

void DecodePanel(const Weight& w, const Tile& tile, Strip<Floats>* panel) {
  WithDecoder(w, [&](auto values, auto shifted) {
    Decode<shifted>(w, tile, values,
                    [=](Index k, int v, Floats weight) { panel[k].v[v] = weight; });
  });
  auto round = [panel, depth = tile.stream.size()](Type type) __attribute__((always_inline)) {
    for (Index k = 0; k < depth; ++k) {
      JAXQ_UNROLL for (Floats& v : panel[k].v) v = Rounded(v, type);
    }
  };
  if (w.rounding == Type::kBF16) round(Type::kBF16);
  if (w.rounding == Type::kF16) round(Type::kF16);
}

// Calls use(rows, first) on blocks of about equal size, whose `rows` is a compile-time constant.
template <int Most, class Use>
JAXQ_INLINE void WithRows(Index rows, Index first, Use use) {
  if (rows == Most) return use(std::integral_constant<int, Most>{}, first);
  if constexpr (Most > 1) WithRows<Most - 1>(rows, first, use);
}

template <int Most, class Use>
JAXQ_INLINE void ForRowBlocks(Index count, Use use) {
  for (Index first = 0, rows; first < count; first += rows) {
    const Index left = count - first;
    rows = left <= Most ? left : left < 2 * Most ? (left + 1) / 2 : Most;
    WithRows<Most>(rows, first, use);
  }
}

template <int Rows>
__attribute__((noinline)) void AddRows(const Strip<Floats>* panel, Index depth, const float* x,
                                       Index stride, Strip<Floats>* sums) {
  Floats sum[Rows][kVectors] = {};
  for (Index line = 0; line < depth; line += 16) {
    JAXQ_UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(x + (Rows + r) * stride + line);
    for (Index k = line, last = Least(line + 16, depth); k < last; ++k) {
      JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
        JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] +=
            panel[k].v[v] * x[r * stride + k];
      }
    }
  }
  JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) sums[r].v[v] += sum[r][v];
  }
}

void AddPanel(const Strip<Floats>* panel, Index depth, const float* x, Index rows, Index stride,
              Strip<Floats>* sums) {
  ForRowBlocks<kFloatRows>(rows, [=](auto count, Index first) {
    AddRows<count>(panel, depth, x + first * stride, stride, sums + first);
  });
}

// `sums` is [strips of outputs][rows], from the tile's first output.
void AddFloatTile(const Task& task, const Tile& tile, Strip<Floats>* panel, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  const Index rows = task.rows.size(), depth = tile.stream.size();
  if (task.contracts_stream) {
    const float* x = task.x + task.rows.first * w.length + tile.stream.first;
    DecodePanel(w, tile, panel);
    return AddPanel(panel, depth, x, rows, w.length, sums);
  }
  // The channels are contracted, as in a backward pass, so the panel is transposed.
  DecodePanel(w, tile, panel);
  std::memset(panel + depth, 0, (RoundUp(depth, kStrip) - depth) * sizeof *panel);
  const float* x = task.x + task.rows.first * w.channels + tile.channel;
  for (Index k = 0; k < depth; k += kStrip, sums += rows) {
    Strip<Floats> square[kStrip];
    LoadTransposed(square, kStrip,
                   [=](int i, Index c) { return (Words)panel[k + i].v[c / kLanes]; });
    AddPanel(square, Least(kStrip, w.channels - tile.channel), x, rows, w.channels, sums);
  }
}

}  // namespace
}  // namespace jaxq
