// Float activations. Each weight is dequantized exactly, so products have the range of floats.
#pragma once

#include "tile.h"
#include "word_codes.h"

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

// For blocks of whole words. It fills the panel up to a whole word.
template <int Bits, class Codes>
void DecodeWords(const Weight& w, const Tile& tile, const Codes codes, Strip<Floats>* panel) {
  constexpr int kPerWord = 32 / Bits;
  Index end = (tile.first_block + 1) * w.block - tile.stream.first;
  for (Index k = 0, b = 0; k < tile.stream.size(); k += kPerWord) {
    if (k >= end) ++b, end += w.block;
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale = tile.scale[b].v[v];
      codes(Word<Bits>{tile.words[k / kPerWord].v[v], {}, 0},
            [&](int j, Floats values) __attribute__((always_inline)) {
              panel[k + j].v[v] = values * codes.unit * scale;
            });
    }
  }
}

// For the elements that are much faster to decode a word at a time.
bool DecodeByWord([[maybe_unused]] const Weight& w, [[maybe_unused]] const Tile& tile,
                  [[maybe_unused]] Strip<Floats>* panel) {
#ifdef JAXQ_AVX2
  const Element& element = w.element;
  const bool is_plain = !w.zero_point.data && !w.offset.data && !w.center;
  if (!is_plain || w.stride != element.bits || (w.block % 8 && w.block < w.length)) return false;
  if (element.kind == Kind::kTable && element.bits == 4) {
    element.step ? DecodeWords<4>(w, tile, ByteTableCodes(element), panel)
                 : DecodeWords<4>(w, tile, PlaneTableCodes(element), panel);
    return true;
  }
  if (element.kind == Kind::kFloat && element.bits == 8 && element.specials == Specials::kAllOnes &&
      ByteFloatCodes<8>::Fits(element)) {
    DecodeWords<8>(w, tile, ByteFloatCodes<8>(element), panel);
    return true;
  }
#endif
  return false;
}

void DecodePanel(const Weight& w, const Tile& tile, Strip<Floats>* panel) {
  if (!DecodeByWord(w, tile, panel)) {
    WithDecoder(w, [&](auto values, auto shifted) {
      Decode<shifted>(w, tile, values,
                      [=](Index k, int v, Floats weight) { panel[k].v[v] = weight; });
    });
  }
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

JAXQ_INLINE Floats Add(Floats sum, Floats w, float x) { return sum + w * x; }
JAXQ_INLINE Floats Add(Floats sum, Floats w, std::uint32_t pair) {
  return DotBfloat16(sum, (Words)w, Words{} + pair);
}

// An input is a float, or a pair of bfloat16, as the panel's entries then are.
template <int Rows, class Input>
__attribute__((noinline)) void AddRows(const Strip<Floats>* panel, Index depth, const Input* x,
                                       Index stride, Strip<Floats>* sums) {
  Floats sum[Rows][kVectors] = {};
  for (Index line = 0; line < depth; line += 16) {
    JAXQ_UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(x + (Rows + r) * stride + line);
    for (Index k = line, last = Least(line + 16, depth); k < last; ++k) {
      JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
        JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
          sum[r][v] = Add(sum[r][v], panel[k].v[v], x[r * stride + k]);
        }
      }
    }
  }
  JAXQ_UNROLL for (int r = 0; r < Rows; ++r) {
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) sums[r].v[v] += sum[r][v];
  }
}

// The panel meets the inputs from `first` on, in rows of `length`. It is overwritten.
void AddPanel(const Task& task, Strip<Floats>* panel, Index depth, Index first, Index length,
              Strip<Floats>* sums) {
  auto add = [&](const auto* x, Index count, Index stride) {
    ForRowBlocks<kFloatRows>(task.rows.size(), [=, &task](auto rows, Index row) {
      AddRows<rows>(panel, count, x + (task.rows.first + row) * stride, stride, sums + row);
    });
  };
  if constexpr (kHasBfloat16Dots) {
    for (Index k = 0; task.pairs && k < depth; k += 2) {
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words high = k + 1 < depth ? (Words)panel[k + 1].v[v] & 0xFFFF0000 : Words{};
        panel[k / 2].v[v] = (Floats)((Words)panel[k].v[v] >> 16 | high);
      }
    }
    if (task.pairs) return add(task.pairs + first / 2, CeilDiv(depth, 2), CeilDiv(length, 2));
  }
  add(task.x + first, depth, length);
}

// `sums` is [strips of outputs][rows], from the tile's first output.
void AddFloatTile(const Task& task, const Tile& tile, Strip<Floats>* panel, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  const Index depth = tile.stream.size();
  DecodePanel(w, tile, panel);
  if (task.contracts_stream) return AddPanel(task, panel, depth, tile.stream.first, w.length, sums);
  // The channels are contracted, as in a backward pass, so the panel is transposed.
  std::memset(panel + depth, 0, (RoundUp(depth, kStrip) - depth) * sizeof *panel);
  for (Index k = 0; k < depth; k += kStrip, sums += task.rows.size()) {
    Strip<Floats> square[kStrip];
    LoadTransposed(square, kStrip,
                   [=](int i, Index c) { return (Words)panel[k + i].v[c / kLanes]; });
    AddPanel(task, square, Least(kStrip, w.channels - tile.channel), tile.channel, w.channels,
             sums);
  }
}

}  // namespace
}  // namespace jaxq
