// What each instruction set provides. The rest is GCC's and Clang's vector syntax.
//
// Everything that includes this is compiled once for each set, so it has internal linkage.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(JAXQ_AVX512_VNNI)
#define JAXQ_AVX512
#elif defined(JAXQ_AVX512) || defined(JAXQ_AVX2)
#define JAXQ_DOTS_BY_PAIRS
#endif

#if defined(JAXQ_AVX512) || defined(JAXQ_AVX2)
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(JAXQ_NEON)
#include <arm_neon.h>
#endif

#define JAXQ_INLINE inline __attribute__((always_inline))
#define JAXQ_UNROLL _Pragma("GCC unroll 16")

namespace jaxq {
namespace {

// The rows are as many as leave their sums in registers. A lookup is fast up to kLookupBits.
#if defined(JAXQ_AVX512_VNNI)
constexpr int kLanes = 16, kFloatRows = 6, kIntegerRows = 6, kLookupBits = 4;
#elif defined(JAXQ_AVX512)
constexpr int kLanes = 16, kFloatRows = 6, kIntegerRows = 5, kLookupBits = 4;
#elif defined(JAXQ_AVX2)
constexpr int kLanes = 8, kFloatRows = 3, kIntegerRows = 2, kLookupBits = 3;
#elif defined(JAXQ_NEON)
constexpr int kLanes = 4, kFloatRows = 5, kIntegerRows = 5, kLookupBits = 0;
#else
constexpr int kLanes = 4, kFloatRows = 2, kIntegerRows = 2, kLookupBits = 0;
#endif

// A strip of channels is four vectors of floats, or one of bytes.
constexpr int kVectors = 4, kStrip = kVectors * kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(4 * kLanes)));

template <class Vector>
JAXQ_INLINE Vector Load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

// The rest of the vector is arbitrary.
template <int Bytes>
JAXQ_INLINE Words LoadFirst(const void* from) {
#if defined(JAXQ_AVX512)
  if constexpr (Bytes == 16) return (Words)_mm512_castsi128_si512(Load<__m128i>(from));
  if constexpr (Bytes == 32) return (Words)_mm512_castsi256_si512(Load<__m256i>(from));
#elif defined(JAXQ_AVX2)
  if constexpr (Bytes == 8) return (Words)_mm256_castsi128_si256(_mm_loadu_si64(from));
  if constexpr (Bytes == 16) return (Words)_mm256_castsi128_si256(Load<__m128i>(from));
#endif
  Words v = {};
  std::memcpy(&v, from, Bytes);
  return v;
}

// A table for LookupBytes.
JAXQ_INLINE Words Repeated(const std::int8_t (&bytes)[16]) {
  Words v = {};
  JAXQ_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = Load<std::uint32_t>(bytes + i % 4 * 4);
  return v;
}

JAXQ_INLINE Floats ToFloats(Words v) { return __builtin_convertvector((Ints)v, Floats); }

// These two stop the compiler from hoisting addresses and postponing sums, which spills registers.
template <class T>
JAXQ_INLINE T* Opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

JAXQ_INLINE void Settle([[maybe_unused]] Words& v) {
#ifdef __AVX2__
  asm volatile("" : "+v"(v));
#endif
}

// Keeps a product from being fused with the sums that use it.
JAXQ_INLINE Floats Unfused(Floats v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#elif !defined(__x86_64__) || defined(__FMA__)
  asm("" : "+m"(v));
#endif
  return v;
}

// Each set defines:
//   WidenBytes, WidenHalves  zero-extend the first kLanes bytes or 16-bit numbers
//   FromFloat16              the first kLanes float16 numbers
//   SplitFloat16             the float16 in the low half of each lane, and that in the high half
//   Lookup                   table[lane & 15]
//   LookupBytes              table[byte] for bytes below 16. Every 16 bytes of the table are alike
//   Interleave, OrderLanes   together, four rows of kStrip bytes become kStrip words, the first
//                            row lowest. Lane-wise work may come between the two
//   LoadFourWords            v[i] is word i of each of kLanes rows
//   Transpose                kLanes x kLanes words
//   DotNibbles, NibbleTotal  as DotBytes, up to eight times on w below 16, and then the total
//   DotBytes                 sum + the four products of bytes in each lane. Those of x are signed.
//                            Those of w are unsigned unless kSignedBytes, and below 128 unless Wide
#if defined(JAXQ_AVX512)

constexpr bool kSignedBytes = false;

JAXQ_INLINE Words WidenBytes(Words v) { return (Words)_mm512_cvtepu8_epi32(Load<__m128i>(&v)); }
JAXQ_INLINE Words WidenHalves(Words v) { return (Words)_mm512_cvtepu16_epi32(Load<__m256i>(&v)); }
JAXQ_INLINE Floats FromFloat16(Words v) { return _mm512_cvtph_ps(Load<__m256i>(&v)); }
JAXQ_INLINE void SplitFloat16(Words v, Floats (&halves)[2]) {
  halves[0] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)v));
  halves[1] = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(v >> 16)));
}
JAXQ_INLINE Floats Min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
JAXQ_INLINE Floats Lookup(const Floats* table, Words codes) {
  return _mm512_permutexvar_ps((__m512i)codes, table[0]);
}
JAXQ_INLINE Floats LookupFast(const Floats* table, Words codes) { return Lookup(table, codes); }
JAXQ_INLINE Words LookupBytes(Words table, Words codes) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
}

JAXQ_INLINE void Interleave(Words (&v)[4]) {
  const __m512i r[4] = {(__m512i)v[0], (__m512i)v[1], (__m512i)v[2], (__m512i)v[3]};
  __m512i a = _mm512_unpacklo_epi8(r[0], r[1]), b = _mm512_unpackhi_epi8(r[0], r[1]);
  __m512i c = _mm512_unpacklo_epi8(r[2], r[3]), d = _mm512_unpackhi_epi8(r[2], r[3]);
  v[0] = (Words)_mm512_unpacklo_epi16(a, c), v[1] = (Words)_mm512_unpackhi_epi16(a, c);
  v[2] = (Words)_mm512_unpacklo_epi16(b, d), v[3] = (Words)_mm512_unpackhi_epi16(b, d);
}

JAXQ_INLINE void OrderLanes(Words (&v)[4]) {
  __m512i a = _mm512_shuffle_i32x4((__m512i)v[0], (__m512i)v[1], 0x88);
  __m512i b = _mm512_shuffle_i32x4((__m512i)v[0], (__m512i)v[1], 0xDD);
  __m512i c = _mm512_shuffle_i32x4((__m512i)v[2], (__m512i)v[3], 0x88);
  __m512i d = _mm512_shuffle_i32x4((__m512i)v[2], (__m512i)v[3], 0xDD);
  v[0] = (Words)_mm512_shuffle_i32x4(a, c, 0x88), v[1] = (Words)_mm512_shuffle_i32x4(b, d, 0x88);
  v[2] = (Words)_mm512_shuffle_i32x4(a, c, 0xDD), v[3] = (Words)_mm512_shuffle_i32x4(b, d, 0xDD);
}

// Transposes 4 x 4 words within each 128 bits.
JAXQ_INLINE void TransposeQuads(Words* v) {
  __m512i a = _mm512_unpacklo_epi32((__m512i)v[0], (__m512i)v[1]);
  __m512i b = _mm512_unpackhi_epi32((__m512i)v[0], (__m512i)v[1]);
  __m512i c = _mm512_unpacklo_epi32((__m512i)v[2], (__m512i)v[3]);
  __m512i d = _mm512_unpackhi_epi32((__m512i)v[2], (__m512i)v[3]);
  v[0] = (Words)_mm512_unpacklo_epi64(a, c), v[1] = (Words)_mm512_unpackhi_epi64(a, c);
  v[2] = (Words)_mm512_unpacklo_epi64(b, d), v[3] = (Words)_mm512_unpackhi_epi64(b, d);
}

JAXQ_INLINE void LoadFourWords(const std::uint8_t* from, std::int64_t pitch, Words (&v)[4]) {
  JAXQ_UNROLL for (int r = 0; r < 4; ++r, from = Opaque(from + pitch)) {
    __m512i rows = _mm512_castsi128_si512(Load<__m128i>(from));
    rows = _mm512_inserti32x4(rows, Load<__m128i>(from + 4 * pitch), 1);
    rows = _mm512_inserti32x4(rows, Load<__m128i>(from + 8 * pitch), 2);
    v[r] = (Words)_mm512_inserti32x4(rows, Load<__m128i>(from + 12 * pitch), 3);
  }
  TransposeQuads(v);
}

JAXQ_INLINE void Transpose(Words (&v)[16]) {
  JAXQ_UNROLL for (int i = 0; i < 16; i += 4) TransposeQuads(v + i);
  JAXQ_UNROLL for (int i = 0; i < 4; ++i) {
    Words quads[4] = {v[i], v[i + 4], v[i + 8], v[i + 12]};
    OrderLanes(quads);
    JAXQ_UNROLL for (int j = 0; j < 4; ++j) v[i + 4 * j] = quads[j];
  }
}

#ifdef JAXQ_DOTS_BY_PAIRS
JAXQ_INLINE Words DotPairs(Words w, Words x) {
  return (Words)_mm512_maddubs_epi16((__m512i)w, (__m512i)x);
}
JAXQ_INLINE Words NibbleTotal(Words sum) {
  return (Words)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
}
#else
template <bool Wide>
JAXQ_INLINE Words DotBytes(Words sum, Words w, Words x) {
#ifdef __AVX512VNNI__  // with the intrinsic, GCC 12 copies each sum to another register and back
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#else                  // emulated, in a test
  return (Words)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
#endif
}
#endif

#elif defined(JAXQ_AVX2)

constexpr bool kSignedBytes = false;

JAXQ_INLINE Words WidenBytes(Words v) { return (Words)_mm256_cvtepu8_epi32(Load<__m128i>(&v)); }
JAXQ_INLINE Words WidenHalves(Words v) { return (Words)_mm256_cvtepu16_epi32(Load<__m128i>(&v)); }
JAXQ_INLINE Floats FromFloat16(Words v) { return _mm256_cvtph_ps(Load<__m128i>(&v)); }
JAXQ_INLINE void SplitFloat16(Words v, Floats (&halves)[2]) {
  const Words order = Words{0, 8, 2, 10, 0, 8, 2, 10} * 0x01010101 + 0x05040100;
  const __m256i sorted =
      _mm256_permute4x64_epi64(_mm256_shuffle_epi8((__m256i)v, (__m256i)order), 0xD8);
  halves[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
  halves[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}
JAXQ_INLINE Floats Min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
JAXQ_INLINE Floats LookupFast(const Floats* table, Words codes) {
  return _mm256_permutevar8x32_ps(table[0], (__m256i)codes);
}
JAXQ_INLINE Floats Lookup(const Floats* table, Words codes) {
  Floats low = LookupFast(table, codes), high = LookupFast(table + 1, codes);
  return _mm256_blendv_ps(low, high, (Floats)(codes << 28));
}
JAXQ_INLINE Words LookupBytes(Words table, Words codes) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
}

JAXQ_INLINE void Interleave(Words (&v)[4]) {
  const __m256i r[4] = {(__m256i)v[0], (__m256i)v[1], (__m256i)v[2], (__m256i)v[3]};
  __m256i a = _mm256_unpacklo_epi8(r[0], r[1]), b = _mm256_unpackhi_epi8(r[0], r[1]);
  __m256i c = _mm256_unpacklo_epi8(r[2], r[3]), d = _mm256_unpackhi_epi8(r[2], r[3]);
  v[0] = (Words)_mm256_unpacklo_epi16(a, c), v[1] = (Words)_mm256_unpackhi_epi16(a, c);
  v[2] = (Words)_mm256_unpacklo_epi16(b, d), v[3] = (Words)_mm256_unpackhi_epi16(b, d);
}

// Swaps the high half of `a` with the low half of `b`.
JAXQ_INLINE void SwapHalves(Words& a, Words& b) {
  const Words low = (Words)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x20);
  b = (Words)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31), a = low;
}

JAXQ_INLINE void OrderLanes(Words (&v)[4]) {
  SwapHalves(v[0], v[1]), SwapHalves(v[2], v[3]);
  const Words third = v[1];
  v[1] = v[2], v[2] = third;
}

// Transposes 4 x 4 words within each 128 bits.
JAXQ_INLINE void TransposeQuads(Words* v) {
  __m256i a = _mm256_unpacklo_epi32((__m256i)v[0], (__m256i)v[1]);
  __m256i b = _mm256_unpackhi_epi32((__m256i)v[0], (__m256i)v[1]);
  __m256i c = _mm256_unpacklo_epi32((__m256i)v[2], (__m256i)v[3]);
  __m256i d = _mm256_unpackhi_epi32((__m256i)v[2], (__m256i)v[3]);
  v[0] = (Words)_mm256_unpacklo_epi64(a, c), v[1] = (Words)_mm256_unpackhi_epi64(a, c);
  v[2] = (Words)_mm256_unpacklo_epi64(b, d), v[3] = (Words)_mm256_unpackhi_epi64(b, d);
}

JAXQ_INLINE void LoadFourWords(const std::uint8_t* from, std::int64_t pitch, Words (&v)[4]) {
  JAXQ_UNROLL for (int r = 0; r < 4; ++r, from = Opaque(from + pitch)) {
    v[r] = (Words)_mm256_set_m128i(Load<__m128i>(from + 4 * pitch), Load<__m128i>(from));
  }
  TransposeQuads(v);
}

JAXQ_INLINE void Transpose(Words (&v)[8]) {
  TransposeQuads(v), TransposeQuads(v + 4);
  JAXQ_UNROLL for (int i = 0; i < 4; ++i) SwapHalves(v[i], v[i + 4]);
}

JAXQ_INLINE Words DotPairs(Words w, Words x) {
  return (Words)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
}
JAXQ_INLINE Words NibbleTotal(Words sum) {
  return (Words)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
}

#elif defined(JAXQ_NEON)

constexpr bool kSignedBytes = true;

JAXQ_INLINE Words WidenHalves(Words v) { return (Words)vmovl_u16(vget_low_u16((uint16x8_t)v)); }
JAXQ_INLINE Words WidenBytes(Words v) {
  return WidenHalves((Words)vmovl_u8(vget_low_u8((uint8x16_t)v)));
}
JAXQ_INLINE Floats FromFloat16(Words v) {
  return (Floats)vcvt_f32_f16(vget_low_f16((float16x8_t)v));
}
JAXQ_INLINE void SplitFloat16(Words v, Floats (&halves)[2]) {
  halves[0] = FromFloat16((Words)vuzp1q_u16((uint16x8_t)v, (uint16x8_t)v));
  halves[1] = FromFloat16((Words)vuzp2q_u16((uint16x8_t)v, (uint16x8_t)v));
}
JAXQ_INLINE Floats Min(Floats a, Floats b) {
  return (Floats)vminq_f32((float32x4_t)a, (float32x4_t)b);
}
JAXQ_INLINE Floats Lookup(const Floats* table, Words codes) {
  uint8x16x4_t bytes = {
      {(uint8x16_t)table[0], (uint8x16_t)table[1], (uint8x16_t)table[2], (uint8x16_t)table[3]}};
  return (Floats)vqtbl4q_u8(bytes, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
}
JAXQ_INLINE Floats LookupFast(const Floats* table, Words codes) { return Lookup(table, codes); }
JAXQ_INLINE Words LookupBytes(Words table, Words codes) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
}

JAXQ_INLINE void Interleave(Words (&v)[4]) {
  uint8x16x2_t low = vzipq_u8((uint8x16_t)v[0], (uint8x16_t)v[1]);
  uint8x16x2_t high = vzipq_u8((uint8x16_t)v[2], (uint8x16_t)v[3]);
  JAXQ_UNROLL for (int i = 0; i < 2; ++i) {
    uint16x8x2_t words = vzipq_u16((uint16x8_t)low.val[i], (uint16x8_t)high.val[i]);
    v[2 * i] = (Words)words.val[0], v[2 * i + 1] = (Words)words.val[1];
  }
}

JAXQ_INLINE void Transpose(Words (&v)[4]) {
  uint32x4x2_t even = vzipq_u32((uint32x4_t)v[0], (uint32x4_t)v[2]);
  uint32x4x2_t odd = vzipq_u32((uint32x4_t)v[1], (uint32x4_t)v[3]);
  JAXQ_UNROLL for (int i = 0; i < 2; ++i) {
    uint32x4x2_t rows = vzipq_u32(even.val[i], odd.val[i]);
    v[2 * i] = (Words)rows.val[0], v[2 * i + 1] = (Words)rows.val[1];
  }
}

template <bool Wide>
JAXQ_INLINE Words DotBytes(Words sum, Words w, Words x) {
  return (Words)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}

#else

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
constexpr bool kSignedBytes = false;

JAXQ_INLINE Words WidenBytes(Words v) {
  return Words{v[0], v[0] >> 8, v[0] >> 16, v[0] >> 24} & 255;
}
JAXQ_INLINE Words WidenHalves(Words v) { return Words{v[0], v[0] >> 16, v[1], v[1] >> 16} & 65535; }
JAXQ_INLINE Floats FromLowHalves(Words v) {
  Floats finite = (Floats)((v & 0x7FFF) << 13) * 0x1p112f;
  return (Floats)((Words)finite | ((Words)(finite >= 65536.f) & 0x7F800000) | (v & 0x8000) << 16);
}
JAXQ_INLINE Floats FromFloat16(Words v) { return FromLowHalves(WidenHalves(v)); }
JAXQ_INLINE void SplitFloat16(Words v, Floats (&halves)[2]) {
  halves[0] = FromLowHalves(v), halves[1] = FromLowHalves(v >> 16);
}
JAXQ_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
JAXQ_INLINE Floats Lookup(const Floats* table, Words codes) {
  const float* entries = reinterpret_cast<const float*>(table);
  codes &= 15;
  return Floats{entries[codes[0]], entries[codes[1]], entries[codes[2]], entries[codes[3]]};
}
JAXQ_INLINE Floats LookupFast(const Floats* table, Words codes) { return Lookup(table, codes); }
JAXQ_INLINE Words LookupBytes(Words table, Words codes) {
  Bytes values{};
  for (int i = 0; i < 16; ++i) values[i] = ((Bytes)table)[((Bytes)codes)[i] & 15];
  return (Words)values;
}

JAXQ_INLINE void Interleave(Words (&v)[4]) {
  std::uint8_t rows[4][16], words[16][4];
  std::memcpy(rows, v, sizeof rows);
  for (int i = 0; i < 16; ++i) {
    JAXQ_UNROLL for (int j = 0; j < 4; ++j) words[i][j] = rows[j][i];
  }
  std::memcpy(v, words, sizeof words);
}

JAXQ_INLINE void Transpose(Words (&v)[4]) {
  const Words r[4] = {v[0], v[1], v[2], v[3]};
  JAXQ_UNROLL for (int i = 0; i < 4; ++i) v[i] = Words{r[0][i], r[1][i], r[2][i], r[3][i]};
}

template <bool Wide>
JAXQ_INLINE Words DotBytes(Words sum, Words w, Words x) {
  using Halves = std::int16_t __attribute__((vector_size(16)));
  Ints even = (Ints)((Halves)(w & 0x00FF00FF) * ((Halves)(x << 8) >> 8));
  Ints odd = (Ints)((Halves)(w >> 8 & 0x00FF00FF) * ((Halves)x >> 8));
  Ints low = ((Ints)((Words)even << 16) >> 16) + ((Ints)((Words)odd << 16) >> 16);
  return sum + (Words)(low + (even >> 16) + (odd >> 16));
}

#endif

#ifdef JAXQ_DOTS_BY_PAIRS
// Without VNNI, x86 adds two products of bytes into 16 bits.
using Shorts = std::uint16_t __attribute__((vector_size(4 * kLanes)));

JAXQ_INLINE Words DotNibbles(Words sum, Words w, Words x) {
  return (Words)((Shorts)sum + (Shorts)DotPairs(w, x));
}

template <bool Wide>
JAXQ_INLINE Words DotBytes(Words sum, Words w, Words x) {
  if constexpr (Wide) {  // two full products would saturate their 16-bit sum
    return DotBytes<false>(DotBytes<false>(sum, w & 0x7F7F7F7F, x), w & 0x80808080, x);
  }
  return sum + NibbleTotal(DotPairs(w, x));
}
#else
JAXQ_INLINE Words DotNibbles(Words sum, Words w, Words x) { return DotBytes<false>(sum, w, x); }
JAXQ_INLINE Words NibbleTotal(Words sum) { return sum; }
#endif

// As DotBytes, on signed weights above -128. Giving them the inputs' signs halves the multiplies.
#ifdef JAXQ_AVX2
constexpr bool kHasSignedDots = true;
JAXQ_INLINE Words DotSignedBytes(Words sum, Words w, Words x) {
  const Words magnitudes = (Words)_mm256_abs_epi8((__m256i)x);
  return sum + NibbleTotal(DotPairs(magnitudes, (Words)_mm256_sign_epi8((__m256i)w, (__m256i)x)));
}
#else
constexpr bool kHasSignedDots = false;
JAXQ_INLINE Words DotSignedBytes(Words, Words, Words) { __builtin_trap(); }
#endif

// sum + the two products of bfloat16 in each lane. Only some CPUs with VNNI have it.
#ifdef JAXQ_AVX512_VNNI
constexpr bool kHasBfloat16Dots = true;
JAXQ_INLINE Floats DotBfloat16(Floats sum, Words w, Words x) {
#ifdef __AVX512VNNI__  // its intrinsic would need another build of every kernel
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
  return sum;
#else
  return EmulatedDotBfloat16(sum, w, x);
#endif
}
#else
constexpr bool kHasBfloat16Dots = false;
JAXQ_INLINE Floats DotBfloat16(Floats, Words, Words) { __builtin_trap(); }
#endif

#if !defined(JAXQ_AVX2) && !defined(JAXQ_AVX512)
JAXQ_INLINE void OrderLanes(Words (&)[4]) {}
JAXQ_INLINE void LoadFourWords(const std::uint8_t* from, std::int64_t pitch, Words (&v)[4]) {
  JAXQ_UNROLL for (int r = 0; r < 4; ++r) v[r] = Load<Words>(from + r * pitch);
  Transpose(v);
}
#endif

}  // namespace
}  // namespace jaxq
