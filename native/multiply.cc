// Runs a product's tasks with this machine's kernels.
#include "multiply.h"

#include <algorithm>
#include <cmath>
#include <new>
#include <numeric>
#include <optional>

#include "plan.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jaxq {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels,
    neon_kernels;

const Kernels* KernelsFor(InstructionSet set) {
#if defined(__x86_64__)
  if (set == InstructionSet::kAvx2 && __builtin_cpu_supports("avx2") &&
      __builtin_cpu_supports("fma")) {
    return &avx2_kernels;
  }
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (set == InstructionSet::kAvx512 && has_avx512) return &avx512_kernels;
  if (set == InstructionSet::kAvx512Vnni && has_avx512 && __builtin_cpu_supports("avx512vnni")) {
    return &avx512_vnni_kernels;
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (set == InstructionSet::kNeon && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return &neon_kernels;
#elif defined(__aarch64__) && defined(__APPLE__)
  if (set == InstructionSet::kNeon) return &neon_kernels;
#endif
  return set == InstructionSet::kPortable ? &portable_kernels : nullptr;
}

namespace {

class Memory {
 public:
  explicit Memory(Index bytes) : data_(::operator new(bytes, kAligned)) {}
  Memory(const Memory&) = delete;
  ~Memory() { ::operator delete(data_, kAligned); }
  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

 private:
  static constexpr std::align_val_t kAligned{64};
  void* data_;
};

// The i-th of `count` nearly equal pieces, which start at multiples of `unit`.
Range Piece(Index length, Index unit, Index count, Index i) {
  const Index units = CeilDiv(length, unit);
  return {units * i / count * unit, std::min(units * (i + 1) / count * unit, length)};
}

// The activations of an integer product, quantized if need be, and laid out for the kernels.
class IntegerInputs {
 public:
  IntegerInputs(const Operands& a, const Options& o, const Task& task, const Kernels& kernels,
                const Pool& pool, Index workers)
      : count_(a.x.shape[0] * a.x.shape[1]),
        length_(a.x.shape[2]),
        rows_(Geometry(o, task, length_)),
        values_(o.x_block ? a.x.size() : 0),
        scales_(o.x_block ? count_ * CeilDiv(length_, rows_.group) * sizeof(float) : 0),
        prepared_(count_ * rows_.stride),
        steps_(count_ * CeilDiv(length_, rows_.step) * sizeof(Step)) {
    rows_.values = o.x_block ? values_.as<std::int8_t>() : Matrix<std::int8_t>(a.x, 0);
    rows_.scale = o.x_block ? scales_.as<float>() : Matrix<float>(a.x_scale, 0);
    rows_.zero_point = Matrix<std::int32_t>(a.x_zero_point, 0);
    rows_.prepared = prepared_.as<std::int8_t>(), rows_.steps = steps_.as<Step>();
    const Index pieces = std::min(CeilDiv(a.x.size(), 32 << 10), count_);
    ParallelFor(pool, workers, pieces, [&](Index i, Index) {
      const Range piece = Piece(count_, 1, pieces, i);
      for (Index r = piece.first; o.x_block && r < piece.last; ++r) {
        kernels.quantize(Matrix<float>(a.x, 0) + r * length_, length_, rows_.group,
                         values_.as<std::int8_t>() + r * length_,
                         scales_.as<float>() + r * CeilDiv(length_, rows_.group));
      }
      kernels.prepare(task.weight, rows_, piece);
    });
  }

  const IntegerRows& get() const { return rows_; }

 private:
  static IntegerRows Geometry(const Options& o, const Task& task, Index length) {
    IntegerRows x{};
    x.group = o.x_block ? o.x_block : o.group;
    x.step = task.unit ? task.unit : o.group < length ? std::gcd(o.group, task.depth) : task.depth;
    const auto set = InstructionSet(o.instruction_set);
    if ((set == InstructionSet::kAvx2 || set == InstructionSet::kAvx512) && o.bits <= 4) {
      x.step = std::gcd(x.step, kNibbleStep);
    }
    x.stride = RoundUp(length, 64) | 64;  // an odd number of cache lines, so rows do not collide
    return x;
  }
  const Index count_, length_;
  IntegerRows rows_;
  const Memory values_, scales_, prepared_, steps_;
};

}  // namespace

void Multiply(const Operands& a, const Options& o, const float* table, const Pool& pool) {
  const Kernels& kernels = *KernelsFor(InstructionSet(o.instruction_set));
  const std::vector<Run> runs = RunsOf(a);
  const Index inputs = a.x.shape[2];
  Index longest = 0;
  for (const Run& run : runs) longest = std::max(longest, run.computed.size());
  const Index outputs = a.y.shape[2], threads = std::max<Index>(pool.threads, 1);
  Task common = CommonPart(a, o, table);
  const Cuts cuts = CutsFor(a, o, common.depth, threads);
  const Index per_product = cuts.parts * cuts.columns * cuts.bands, workers = cuts.workers;

  const bool is_integer = IsInteger(a, o);
  std::optional<IntegerInputs> integers;
  if (is_integer) common.integers = integers.emplace(a, o, common, kernels, pool, workers).get();

  const Memory partial_sums((cuts.parts - 1) * a.y.size() * sizeof(float));
  auto task_for = [&](Index part, Range rows, Range columns) {
    Task task = common;
    const Range in = Piece(inputs, task.unit ? 32 : task.depth, cuts.parts, part);
    task.rows = rows;
    task.stream = task.contracts_stream ? in : columns;
    task.channels = task.contracts_stream ? columns : in;
    task.x = is_integer ? nullptr : Matrix<float>(a.x, 0);
    task.y = part ? partial_sums.as<float>() + (part - 1) * a.y.size() : Matrix<float>(a.y, 0);
    return task;
  };
  const Index widest = CeilDiv(CeilDiv(outputs, kAlignment), cuts.columns) * kAlignment;
  const Index scratch_bytes = RoundUp(
      kernels.scratch_bytes(task_for(0, {0, CeilDiv(longest, cuts.bands)}, {0, widest})), 4096);
  const Memory scratch(workers * scratch_bytes);

  ParallelFor(pool, workers, runs.size() * per_product, [&](Index i, Index worker) {
    const Run& run = runs[i / per_product];
    const Index b = run.batch, column = i % cuts.columns;
    const Index part = i / cuts.columns % cuts.parts;
    const Index band = i % per_product / (cuts.columns * cuts.parts);
    const Range columns = Piece(outputs, kAlignment, cuts.columns, column);
    const Range rows = Piece(run.computed.size(), 1, cuts.bands, band);
    if (!rows.size()) return;
    const Index first = run.computed.first + rows.first, last = run.computed.first + rows.last;
    const Index end = last == run.computed.last ? run.end : last;
    Task task = task_for(part, {first, last}, columns);
    auto result = [&](Index row) { return task.y + row * outputs + columns.first; };
    const Index matrix = a.index.size() ? *Matrix<std::int32_t>(a.index, b) : b;
    if (matrix < 0 || matrix >= a.codes.shape[0]) {
      for (Index r = first; r < end; ++r) std::fill_n(result(r), columns.size(), NAN);
      return;
    }
    Weight& w = task.weight;
    w.codes.data = Matrix<std::uint8_t>(a.codes, matrix);
    w.scale.data = Matrix<std::uint8_t>(a.scale, matrix);
    w.zero_point.data = Matrix<std::uint8_t>(a.zero_point, matrix);
    w.offset.data = Matrix<std::uint8_t>(a.offset, matrix);
    if (a.tensor_scale.size()) w.factor *= *Matrix<float>(a.tensor_scale, b);
    if (a.table.size()) w.element.SetTable(Matrix<float>(a.table, b));
    kernels.run(task, scratch.as<char>() + worker * scratch_bytes);
    for (Index r = last; r < end; ++r) std::copy_n(result(last - 1), columns.size(), result(r));
  });

  float* y = Matrix<float>(a.y, 0);
  for (Index part = 1, size = a.y.size(); part < cuts.parts; ++part) {
    const float* addend = partial_sums.as<float>() + (part - 1) * size;
    for (Index i = 0; i < size; ++i) y[i] += addend[i];
  }
}

}  // namespace jaxq
