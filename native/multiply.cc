// Runs a product's tasks with this machine's kernels.
#include "multiply.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <new>
#include <numeric>
#include <optional>

#include "plan.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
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

bool HasFastBfloat16Dots() {
#if defined(__x86_64__)  // on Intel's cores, they do no more in a cycle than two multiply-adds
  unsigned features, unused;
  return KernelsFor(InstructionSet::kAvx512Vnni) && __builtin_cpu_is("amd") &&
         __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 5 & 1;
#else
  return false;
#endif
}

namespace {

class Memory {
 public:
  explicit Memory(Index bytes) : data_(bytes ? ::operator new(bytes, kAligned) : nullptr) {}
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

  void Dequantize(float* to) const {
    for (Index r = 0, groups = CeilDiv(length_, rows_.group); r < count_; ++r) {
      for (Index k = 0, group = r * groups; k < length_; ++group) {
        const Index zero_point = rows_.zero_point ? rows_.zero_point[group] : 0;
        for (const Index end = std::min(k + rows_.group, length_); k < end; ++k) {
          *to++ = (rows_.values[r * length_ + k] - zero_point) * rows_.scale[group];
        }
      }
    }
  }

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

void PackPairs(const Array& x, std::uint32_t* to) {
  const float* row = Matrix<float>(x, 0);
  for (Index r = 0, length = x.shape[2]; r < x.shape[0] * x.shape[1]; ++r, row += length) {
    for (Index k = 0; k < length / 2; ++k) {
      std::uint32_t bits[2];
      std::memcpy(bits, row + 2 * k, sizeof bits);
      *to++ = bits[0] >> 16 | (bits[1] & 0xFFFF0000);
    }
    if (length % 2) std::memcpy(to, row + length - 1, sizeof *to), *to++ >>= 16;
  }
}

// One weight's tasks.
class Product {
 public:
  Product(const Operands& a, const Options& o, const Task& common, Index threads)
      : a_(a),
        common_(common),
        runs_(RunsOf(a)),
        cuts_(CutsFor(a, o, common.depth, threads)),
        partial_sums_((cuts_.parts - 1) * a.y.size() * sizeof(float)) {}

  Index tasks() const { return runs_.size() * TasksPerRun(); }

  Task Largest() const {
    Index longest = 0;
    for (const Run& run : runs_) longest = std::max(longest, run.computed.size());
    const Index widest = CeilDiv(CeilDiv(a_.y.shape[2], kAlignment), cuts_.columns) * kAlignment;
    return TaskFor(0, {0, CeilDiv(longest, cuts_.bands)}, {0, widest});
  }

  void Compute(Index i, const Kernels& kernels, void* scratch) const {
    const Run& run = runs_[i / TasksPerRun()];
    const Index b = run.batch, outputs = a_.y.shape[2], part = i / cuts_.columns % cuts_.parts;
    const Index band = i % TasksPerRun() / (cuts_.columns * cuts_.parts);
    const Range columns = Piece(outputs, kAlignment, cuts_.columns, i % cuts_.columns);
    const Range rows = Piece(run.computed.size(), 1, cuts_.bands, band);
    if (!rows.size()) return;
    const Index first = run.computed.first + rows.first, last = run.computed.first + rows.last;
    const Index end = last == run.computed.last ? run.end : last;
    Task task = TaskFor(part, {first, last}, columns);
    auto result = [&](Index row) { return task.y + row * outputs + columns.first; };
    const Index matrix = a_.index.size() ? *Matrix<std::int32_t>(a_.index, b) : b;
    if (matrix < 0 || matrix >= a_.codes.shape[0]) {
      for (Index r = first; r < end; ++r) std::fill_n(result(r), columns.size(), NAN);
      return;
    }
    Weight& w = task.weight;
    w.codes.data = Matrix<std::uint8_t>(a_.codes, matrix);
    w.scale.data = Matrix<std::uint8_t>(a_.scale, matrix);
    w.zero_point.data = Matrix<std::uint8_t>(a_.zero_point, matrix);
    w.offset.data = Matrix<std::uint8_t>(a_.offset, matrix);
    if (a_.tensor_scale.size()) w.factor *= *Matrix<float>(a_.tensor_scale, b);
    if (a_.table.size() && b) w.element.SetTable(Matrix<float>(a_.table, b));
    if (!task.x && w.element.step) w.factor *= w.element.step;
    kernels.run(task, scratch);
    for (Index r = last; r < end; ++r) std::copy_n(result(last - 1), columns.size(), result(r));
  }

  void AddParts() const {
    float* y = Matrix<float>(a_.y, 0);
    for (Index part = 1, size = a_.y.size(); part < cuts_.parts; ++part) {
      const float* addend = partial_sums_.as<float>() + (part - 1) * size;
      for (Index i = 0; i < size; ++i) y[i] += addend[i];
    }
  }

 private:
  Index TasksPerRun() const { return cuts_.parts * cuts_.columns * cuts_.bands; }

  Task TaskFor(Index part, Range rows, Range columns) const {
    Task task = common_;
    const Range in = Piece(a_.x.shape[2], task.unit ? 32 : task.depth, cuts_.parts, part);
    task.rows = rows;
    task.stream = task.contracts_stream ? in : columns;
    task.channels = task.contracts_stream ? columns : in;
    task.y = part ? partial_sums_.as<float>() + (part - 1) * a_.y.size() : Matrix<float>(a_.y, 0);
    return task;
  }

  const Operands& a_;
  const Task common_;
  const std::vector<Run> runs_;
  const Cuts cuts_;
  const Memory partial_sums_;
};

// The entries of a learned table are known only now, and may not be integers after all.
void MultiplyAsFloats(Operands a, Options o, const IntegerInputs& integers, const float* table,
                      const Pool& pool) {
  const Memory floats(a.x.size() * sizeof(float));
  integers.Dequantize(floats.as<float>());
  a.x.type = Type::kF32, a.x.data = floats.as<float>(), a.x_scale = a.x_zero_point = {};
  o.group = o.x_block = 0;
  Multiply({a}, o, table, pool);
}

}  // namespace

void Multiply(const std::vector<Operands>& each, const Options& o, const float* table,
              const Pool& pool) {
  const Kernels& kernels = *KernelsFor(InstructionSet(o.instruction_set));
  const Operands& first = each[0];
  const Index threads = std::max<Index>(pool.threads, 1), workers = WorkersFor(each, threads);
  const bool has_pairs = UsesBfloat16Dots(first, o);
  const Memory pairs(has_pairs ? (first.x.size() + first.x.shape[0] * first.x.shape[1]) * 2 : 0);
  if (has_pairs) PackPairs(first.x, pairs.as<std::uint32_t>());

  std::optional<IntegerInputs> integers;
  std::deque<Product> products;
  Index tasks = 0, scratch_bytes = 0;
  for (const Operands& a : each) {
    Task common = CommonPart(a, o, table);
    if (IsInteger(a, o)) {
      if (!integers) integers.emplace(a, o, common, kernels, pool, workers);
      if (!HasIntegerWeights(a, o, table)) {
        MultiplyAsFloats(a, o, *integers, table, pool);
        continue;
      }
      common.integers = integers->get();
    } else {
      common.x = Matrix<float>(a.x, 0), common.pairs = pairs.as<std::uint32_t>();
    }
    const Product& product = products.emplace_back(a, o, common, threads);
    scratch_bytes =
        std::max(scratch_bytes, RoundUp(kernels.scratch_bytes(product.Largest()), 4096));
    tasks += product.tasks();
  }
  const Memory scratch(std::min(workers, tasks) * scratch_bytes);
  ParallelFor(pool, workers, tasks, [&](Index i, Index worker) {
    auto product = products.begin();
    for (; i >= product->tasks(); ++product) i -= product->tasks();
    product->Compute(i, kernels, scratch.as<char>() + worker * scratch_bytes);
  });
  for (const Product& product : products) product.AddParts();
}

}  // namespace jaxq
