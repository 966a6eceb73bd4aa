// The custom call, and the library's exports.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <string>
#include <thread>

#include "multiply.h"

namespace jaxq {
namespace {

namespace ffi = xla::ffi;

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::U8:
      return Type::kU8;
    case ffi::S8:
      return Type::kS8;
    case ffi::S32:
      return Type::kS32;
    case ffi::F16:
      return Type::kF16;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F32:
      return Type::kF32;
    default:
      return Type::kOther;
  }
}

// Leading axes count as one.
bool Read(ffi::AnyBuffer buffer, Array& array) {
  const auto shape = buffer.dimensions();
  const std::size_t rank = shape.size();
  if (rank < 3) return false;
  array = {
      TypeOf(buffer.element_type()), {1, shape[rank - 2], shape[rank - 1]}, buffer.untyped_data()};
  for (std::size_t axis = 0; axis < rank - 2; ++axis) array.shape[0] *= shape[axis];
  return true;
}

ffi::Error Refusal(const char* fault) {
  return ffi::Error::InvalidArgument(std::string("jaxq's native product: ") + fault);
}

Pool PoolOf(ffi::ThreadPool& threads) {
  // With several CPU devices, the pool may have more threads than there are cores.
  static const Index cores = std::thread::hardware_concurrency();
  return {std::min(threads.num_threads(), cores),
          [&threads](std::function<void()> job) { threads.Schedule(std::move(job)); }};
}

// `numbers` are the options, and then for each product a bit for each input that is given.
// Activations are given only for the first.
ffi::Error Compute(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Span<const std::int64_t> numbers, ffi::Span<const float> table) {
  Options options;
  constexpr std::size_t kOptions = sizeof options / sizeof(Index), kActivations = 3;
  if (!results.size() || numbers.size() != kOptions + results.size()) {
    return Refusal("the library is from another version of jaxq; install jaxq again");
  }
  std::memcpy(&options, numbers.begin(), sizeof options);
  if (options.bfloat16_dots && !HasFastBfloat16Dots())
    return Refusal("this machine has no BF16 dots");
  try {
    std::vector<Operands> products(results.size());
    for (std::size_t p = 0, given = 0; p < products.size(); ++p) {
      Operands& a = products[p];
      a.x = products[0].x, a.x_scale = products[0].x_scale;
      a.x_zero_point = products[0].x_zero_point;
      Array* inputs[] = {&a.x,          &a.x_scale, &a.x_zero_point, &a.codes, &a.scale,
                         &a.zero_point, &a.offset,  &a.tensor_scale, &a.index, &a.table};
      auto y = results.get<ffi::AnyBuffer>(p);
      bool fits = y.has_value() && Read(**y, a.y);
      for (std::size_t i = p ? kActivations : 0; i < std::size(inputs); ++i) {
        if (!(numbers[kOptions + p] >> i & 1)) continue;
        auto buffer = args.get<ffi::AnyBuffer>(given++);
        fits = fits && buffer.has_value() && Read(*buffer, *inputs[i]);
      }
      if (!fits) return Refusal("every operand must be an array with three axes or more");
      if (const char* fault = Check(a, options, table.size())) return Refusal(fault);
    }
    Multiply(products, options, table.begin(), PoolOf(threads));
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxq's native product ran out of memory"};
  }
  return ffi::Error::Success();
}

// XLA carries on in the thread that completes a future.
ffi::Future ComputeAndMove(ffi::ThreadPool threads, ffi::RemainingArgs args,
                           ffi::RemainingRets results, ffi::Span<const std::int64_t> numbers,
                           ffi::Span<const float> table) {
  ffi::Promise promise;
  ffi::Future future(promise);
  if (ffi::Error error = Compute(threads, args, results, numbers, table); error.failure()) {
    promise.SetError(std::move(error));
  } else {
    MoveToPool(PoolOf(threads), [promise]() mutable { promise.SetAvailable(); });
  }
  return future;
}

auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<ffi::Span<const std::int64_t>>("options")
      .Attr<ffi::Span<const float>>("table");
}

XLA_FFI_DEFINE_HANDLER(kCompute, Compute, Signature());
XLA_FFI_DEFINE_HANDLER(kComputeAndMove, ComputeAndMove, Signature());

}  // namespace
}  // namespace jaxq

#pragma GCC visibility push(default)

extern "C" XLA_FFI_Error* jaxq_product(XLA_FFI_CallFrame* call) {
  return (jaxq::ShouldMoveToPool() ? jaxq::kComputeAndMove : jaxq::kCompute)(call);
}

extern "C" int jaxq_supports(int set) {
  return jaxq::KernelsFor(jaxq::InstructionSet(set)) != nullptr;
}

extern "C" int jaxq_has_fast_bfloat16_dots() { return jaxq::HasFastBfloat16Dots(); }

#pragma GCC visibility pop
