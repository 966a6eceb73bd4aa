// Runs one task, a tile at a time. It is compiled once for each instruction set.
#include "gemv.h"

namespace jaxq {
namespace {

// Brings a rectangle of a leaf into the L2 cache, in memory order, a share at a time.
class Prefetcher {
 public:
  Prefetcher(const Weight& w, const Leaf& leaf, Range along, Range across, Index shares) {
    const Range rows = w.channels_are_columns ? along : across;
    const Range columns = w.channels_are_columns ? across : along;
    const Index size = SizeOf(leaf.type);
    stride_ = leaf.columns * size, width_ = columns.size() * size;
    rows_ = width_ > 0 ? rows.size() : 0;
    if (rows_ <= 0) return;
    row_ = leaf.data + rows.first * stride_ + columns.first * size;
    if (width_ == stride_) width_ *= rows_, rows_ = 1;
    share_ = CeilDiv(rows_ * CeilDiv(width_, kCacheLine), shares);
  }

  void Advance() {
    for (Index i = 0; i < share_ && rows_ > 0; ++i) {
      __builtin_prefetch(row_ + at_, 0, 2);
      if ((at_ += kCacheLine) >= width_ && --rows_) at_ = 0, row_ += stride_;
    }
  }

 private:
  const std::uint8_t* row_ = nullptr;
  Index stride_, width_, rows_, share_ = 0, at_ = 0;
};

// How many strips each part of the scratch memory has.
struct Sizes {
  explicit Sizes(const Task& task)
      : words(RoundUp(task.depth * task.weight.stride / 32, kLanes)),
        grid(RoundUp(CeilDiv(task.depth, task.weight.block) + 1, kLanes)),
        panel(task.x ? task.depth : task.depth / 2),
        sums(CeilDiv((task.contracts_stream ? task.channels : task.stream).size(), kStrip) *
             task.rows.size()) {}
  Index words, grid, panel, sums;
};

std::size_t ScratchBytes(const Task& task) {
  const Sizes sizes(task);
  return (sizes.words + 3 * sizes.grid + sizes.panel + sizes.sums) * sizeof(Strip<Floats>);
}

// `sums` is [strips of outputs][rows], from the task's first output.
void AddTiles(const Task& task, Tile tile, Strip<Floats>* panel, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  if (!task.stream.size() || !task.channels.size()) return;
  // Few rows follow the weight's memory order. Many keep a slice of the inputs in cache instead.
  const Index rows = task.rows.size();
  const bool by_stream = rows <= kFewRows ? w.channels_are_columns : task.contracts_stream;
  const Range outer = by_stream ? task.stream : task.channels;
  const Range inner = by_stream ? task.channels : task.stream;
  const Index outer_step = by_stream ? task.depth : kStrip;
  const Index inner_step = by_stream ? kStrip : task.depth;
  const Range outputs = task.contracts_stream ? task.channels : task.stream;

  for (Index i = outer.first; i < outer.last; i += outer_step) {
    const Range band{i, Least(i + outer_step, outer.last)};
    const Range next{band.last, Least(band.last + outer_step, outer.last)};
    const Range codes = by_stream ? next : inner, channels = by_stream ? inner : next;
    const Index shares = CeilDiv(inner.size(), inner_step);
    Prefetcher next_codes(w, w.codes, {codes.first * w.stride / 8, codes.last * w.stride / 8},
                          channels, shares);
    Prefetcher next_scales(w, w.scale, {codes.first / w.block, codes.last / w.block},
                           {channels.first / w.channel_block, channels.last / w.channel_block},
                           shares);
    for (Index j = inner.first; j < inner.last; j += inner_step) {
      const Range piece{j, Least(j + inner_step, inner.last)};
      LoadGrids(w, by_stream ? band : piece, by_stream ? j : i, tile), LoadWords(w, tile);
      next_codes.Advance(), next_scales.Advance();
      const Index output = task.contracts_stream ? tile.channel : tile.stream.first;
      Strip<Floats>* own = sums + (output - outputs.first) / kStrip * rows;
      if (task.x) {
        AddFloatTile(task, tile, panel, own);
      } else {
        AddIntegerTile(task, tile, reinterpret_cast<Strip<Words>*>(panel), own);
      }
    }
  }
}

bool AreFinite(const Strip<Floats>* sums, Index count) {
  Floats zeros = {};
  for (Index i = 0; i < count; ++i) {
    JAXQ_UNROLL for (const Floats& v : sums[i].v) zeros += v * 0;
  }
  for (int lane = 1; lane < kLanes; ++lane) zeros[0] += zeros[lane];
  return zeros[0] == 0;
}

// GEMV takes the whole strips and units, and leaves the ragged edges to the tiles.
void AddGemv(const Task& task, const Tile& tile, Strip<Floats>* panel, Strip<Floats>* sums) {
  const Weight& w = task.weight;
  // It loads 16 bytes of a stream at a time, which must not run past the last one.
  const bool overreads = !w.channels_are_columns && task.unit * w.stride < 128;
  const Index channels = Least(task.channels.last, w.channels - overreads) / kStrip * kStrip;
  Task whole = task, last_codes = task, last_channels = task;
  whole.channels.last = last_codes.channels.last = last_channels.channels.first = channels;
  whole.stream.last = last_codes.stream.first = task.stream.last / task.unit * task.unit;
  Gemv(whole, tile, sums);
  const Index count = whole.channels.size() / kStrip * task.rows.size();
  if (task.x && w.rounding != Type::kF32 && !AreFinite(sums, count)) {  // its rounding overflowed
    std::memset(sums, 0, count * sizeof *sums);
    AddTiles(whole, tile, panel, sums);
  }
  AddTiles(last_codes, tile, panel, sums);
  AddTiles(last_channels, tile, panel, sums + count);
}

void Run(const Task& task, void* scratch) {
  const Weight& w = task.weight;
  const Sizes sizes(task);
  Tile tile{};
  tile.words = static_cast<Strip<Words>*>(scratch);
  tile.scale = reinterpret_cast<Strip<Floats>*>(tile.words + sizes.words);
  tile.zero_point = tile.scale + sizes.grid, tile.offset = tile.zero_point + sizes.grid;
  Strip<Floats>*panel = tile.offset + sizes.grid, *sums = panel + sizes.panel;
  std::memset(sums, 0, sizes.sums * sizeof *sums);
  task.unit ? AddGemv(task, tile, panel, sums) : AddTiles(task, tile, panel, sums);

  const Range outputs = task.contracts_stream ? task.channels : task.stream;
  const Index rows = task.rows.size(), width = task.contracts_stream ? w.channels : w.length;
  for (Index r = 0; r < rows; ++r) {
    float* y = task.y + (task.rows.first + r) * width;
    const Strip<Floats>* sum = sums + r;
    Index n = outputs.first;
    for (; n + kStrip <= outputs.last; n += kStrip, sum += rows)
      std::memcpy(y + n, sum, sizeof *sum);
    if (n < outputs.last) std::memcpy(y + n, sum, (outputs.last - n) * sizeof *y);
  }
}

}  // namespace

extern const Kernels JAXQ_KERNELS = {ScratchBytes, QuantizeRow, PrepareRows, Run};

}  // namespace jaxq
