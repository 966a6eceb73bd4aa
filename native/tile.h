// A strip of channels by some codes, brought into the L1 cache in one form whatever the layout.
#pragma once

#include "elements.h"

namespace jaxq {
namespace {

constexpr Index kCacheLine = 64;

constexpr Index Least(Index a, Index b) { return a < b ? a : b; }

// One number for each channel.
template <class Vector>
struct Strip {
  Vector v[kVectors];
};

struct Tile {
  Range stream;
  Index channel, first_block;
  Strip<Words>* words;                        // the streams, 32 bits at a time
  Strip<Floats>*scale, *zero_point, *offset;  // for each block
};

__attribute__((noinline, cold)) Words LoadPadded(const std::uint8_t* data, Index at, Index size) {
  Words v = {};
  if (at < size) std::memcpy(&v, data + at, Least(size - at, sizeof v));
  return v;
}

// Calls `use` with a function that loads the vector at an offset of at most `last` in a leaf.
// Lanes past the end of a row get the next row, and lanes past the end of the leaf get zeros.
template <class Use>
JAXQ_INLINE void WithLoader(const Leaf& leaf, Index last, Use use) {
  const std::uint8_t* data = leaf.data;
  const Index size = leaf.rows * leaf.columns * SizeOf(leaf.type), safe = size - sizeof(Words);
  if (last <= safe) return use([=](Index at) { return Load<Words>(data + at); });
  use([=](Index at) { return at <= safe ? Load<Words>(data + at) : LoadPadded(data, at, size); });
}

// Fills `count` strips, and up to the next multiple of kLanes, from load(channel, first entry).
template <class Vector, class Loader>
JAXQ_INLINE void LoadTransposed(Strip<Vector>* to, Index count, Loader load) {
  for (int v = 0; v < kVectors; ++v) {
    for (Index i = 0; i < count; i += kLanes) {
      Words square[kLanes];
      JAXQ_UNROLL for (int r = 0; r < kLanes; ++r) square[r] = load(v * kLanes + r, i);
      Transpose(square);
      JAXQ_UNROLL for (int r = 0; r < kLanes; ++r) to[i + r].v[v] = (Vector)square[r];
    }
  }
}

void LoadWords(const Weight& w, const Tile& tile) {
  const Index first = tile.stream.first * w.stride / 8, columns = w.codes.columns;
  const Index count = CeilDiv(tile.stream.size() * w.stride, 32);
  Strip<Words>* words = tile.words;
  if (w.channels_are_columns) {
    const Index corner = first * columns + tile.channel;
    return WithLoader(w.codes, corner + (4 * count - 1) * columns, [=](auto load) {
      for (Index i = 0; i < count; ++i) {
        Words rows[4];
        JAXQ_UNROLL for (int r = 0; r < 4; ++r) rows[r] = load(corner + (4 * i + r) * columns);
        Interleave(rows), OrderLanes(rows);
        JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) words[i].v[v] = rows[v];
      }
    });
  }
  const Index corner = tile.channel * columns + first;
  WithLoader(w.codes, corner + (kStrip - 1) * columns + 4 * count, [=](auto load) {
    LoadTransposed(words, count,
                   [=](int c, Index i) { return load(corner + c * columns + 4 * i); });
  });
}

// For blocks that span several channels.
void SpreadGrid(const Weight& w, const Leaf& grid, Index block, Index channel, float factor,
                Strip<Floats>& to) {
  WithConversion(grid.type, [&](auto size, auto convert) {
    const Index row = grid.columns * size, last = Least(kStrip, w.channels - channel);
    const Index across = w.channels_are_columns ? size : row;
    const std::uint8_t* from = grid.data + block * (w.channels_are_columns ? row : size);
    to = {};
    for (Index c = 0, i = channel / w.channel_block; c < last; ++i) {
      Words entry = {};
      std::memcpy(&entry, from + i * across, size);
      const float value = convert(entry)[0] * factor;
      const Index end = Least((i + 1) * w.channel_block - channel, kStrip);
      if (end - c == kStrip) {
        JAXQ_UNROLL for (Floats& v : to.v) v = Floats{} + value;
        return;
      }
      for (; c < end; ++c) to.v[c / kLanes][c % kLanes] = value;
    }
  });
}

// For a whole strip, in a weight whose channels are columns.
JAXQ_INLINE void LoadGridStrip(const Weight& w, const Leaf& grid, Index block, Index channel,
                               float factor, Strip<Floats>& to) {
  if (w.channel_block > 1) return SpreadGrid(w, grid, block, channel, factor, to);
  WithConversion(grid.type, [&](auto size, auto convert) __attribute__((always_inline)) {
    const std::uint8_t* from = grid.data + (block * grid.columns + channel) * size;
    JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
      to.v[v] = convert(LoadFirst<kLanes * size>(from + v * kLanes * size)) * factor;
    }
  });
}

void LoadGrid(const Weight& w, const Leaf& grid, const Tile& tile, Index count, float factor,
              Strip<Floats>* to) {
  if (w.channel_block > 1) {
    for (Index b = 0; b < count; ++b) {
      SpreadGrid(w, grid, tile.first_block + b, tile.channel, factor, to[b]);
    }
    return;
  }
  WithConversion(grid.type, [&](auto size, auto convert) {
    const Index row = grid.columns * size;
    if (w.channels_are_columns || grid.columns == 1) {
      const Index corner = tile.first_block * row + tile.channel * size;
      return WithLoader(grid, corner + (count - 1) * row + kStrip * size, [=](auto load) {
        for (Index b = 0; b < count; ++b) {
          JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
            to[b].v[v] = convert(load(corner + b * row + v * kLanes * size)) * factor;
          }
        }
      });
    }
    const Index corner = tile.channel * row + tile.first_block * size;
    WithLoader(grid, corner + (kStrip - 1) * row + count * size, [=](auto load) {
      LoadTransposed(to, count, [=](int c, Index b) {
        return (Words)(convert(load(corner + c * row + b * size)) * factor);
      });
    });
  });
}

void LoadGrids(const Weight& w, Range stream, Index channel, Tile& tile) {
  tile.stream = stream, tile.channel = channel, tile.first_block = stream.first / w.block;
  const Index count = CeilDiv(stream.last, w.block) - tile.first_block;
  LoadGrid(w, w.scale, tile, count, w.factor, tile.scale);
  if (w.zero_point.data) LoadGrid(w, w.zero_point, tile, count, 1, tile.zero_point);
  if (w.offset.data) LoadGrid(w, w.offset, tile, count, 1, tile.offset);
}

// Reads a tile's codes in order, for any number of bits.
class CodeReader {
 public:
  CodeReader(const Tile& tile, int stride) : next_(tile.words), stride_(stride) {}

  JAXQ_INLINE void Read(Words (&codes)[kVectors]) {
    if (__builtin_expect(unread_ >= stride_, 1)) {
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = held_[v], held_[v] >>= stride_;
    } else {
      JAXQ_UNROLL for (int v = 0; v < kVectors; ++v) {
        codes[v] = held_[v] | next_->v[v] << unread_;
        held_[v] = next_->v[v] >> (stride_ - unread_);
      }
      ++next_, unread_ += 32;
    }
    unread_ -= stride_;
  }

 private:
  const Strip<Words>* next_;
  const int stride_;
  int unread_ = 0;
  Words held_[kVectors] = {};
};

}  // namespace
}  // namespace jaxq
