// Prints how many multiply-adds of 4-bit weights and bytes one core does in a second, from
// registers.
#include <chrono>
#include <cstdio>

#include "simd.h"

int main() {
  using namespace jaxq;
  constexpr int kSums = 12, kSteps = 20'000'000;
  Words sums[kSums] = {}, w = Words{} + 1;
  const auto start = std::chrono::steady_clock::now();
  for (int step = 0; step < kSteps; ++step) {
    JAXQ_UNROLL for (Words& sum : sums) {
      Settle(w);
      sum = DotNibbles(sum, w, w);
      Settle(sum);
    }
  }
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  std::printf("%g\n", 1. * kSteps * kSums * sizeof(Words) / seconds.count());
}
