// Stands in for the compiler's header, so that any machine can test the AVX-512 kernels.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#include <cstdint>
#include <cstring>

// The conversions that SIMDe 0.7 lacks.
template <class From, class To, class Result, class Vector>
Result ConvertLanes(Vector v) {
  From from[16];
  To to[16];
  Result result;
  std::memcpy(from, &v, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = To(from[i]);
  std::memcpy(&result, to, sizeof to);
  return result;
}

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi16
#undef _mm512_cvtph_ps
#define _mm512_cvtepu8_epi32 ConvertLanes<std::uint8_t, std::uint32_t, __m512i>
#define _mm512_cvtepu16_epi32 ConvertLanes<std::uint16_t, std::uint32_t, __m512i>
#define _mm512_cvtepi32_epi16 ConvertLanes<std::uint32_t, std::uint16_t, __m256i>
#define _mm512_cvtph_ps ConvertLanes<_Float16, float, __m512>

// Its alias for this one has the masked form's arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// VDPBF16PS, as Intel's manual gives it: the high pair first, and subnormals are zeros.
template <class Floats, class Words>
Floats EmulatedDotBfloat16(Floats sum, Words a, Words b) {
  auto flushed = [](Floats v) { return ((Words)v & 0x7F800000) == 0 ? Floats{} : v; };
  for (int shift : {0, 16}) {
    const Floats left = (Floats)(a << shift & 0xFFFF0000),
                 right = (Floats)(b << shift & 0xFFFF0000);
    sum = flushed(flushed(sum) + flushed(left) * flushed(right));
  }
  return sum;
}
