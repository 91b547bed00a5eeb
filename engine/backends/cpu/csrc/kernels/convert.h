// Loads and stores of float32 vectors, from and to each stored type. Stores round to nearest even.
#pragma once

#include "vec.h"

namespace kvrelay::KVRELAY_BUILD {

// Not through memcpy, which makes GCC copy arrays of vectors by way of the stack.
using UnalignedF32 [[gnu::aligned(4)]] = F32;
INLINE F32 load(const float* from) { return *reinterpret_cast<const UnalignedF32*>(from); }
INLINE void store(float* to, F32 x) { *reinterpret_cast<UnalignedF32*>(to) = x; }

// For the end of a row: only `count` floats are there, and any other lanes load as `fill`.
INLINE F32 load(const float* from, long count, float fill = 0) {
  if (count >= kLanes) [[likely]] {
    return load(from);
  }
  F32 x = splat(fill);
  for (long i = 0; i < count; i++) x[i] = from[i];
  return x;
}
INLINE void store(float* to, F32 x, long count) {
  if (count >= kLanes) [[likely]] {
    return store(to, x);
  }
  for (long i = 0; i < count; i++) to[i] = x[i];
}

INLINE U32 load_halves(const void* from) {
#if defined(__AVX512F__)
  return (U32)_mm512_cvtepu16_epi32(read<__m256i>(from));
#elif defined(__AVX2__)
  return (U32)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Halves>(from), U32);
#endif
}

// The nearest bfloat16, in the high half of each lane. The low half is junk.
INLINE U32 round_to_bf16(F32 x) { return (U32)x + 0x7fff + ((U32)x >> 16 & 1); }

INLINE F32 load(const Bf16* from) { return (F32)(load_halves(from) << 16); }
INLINE void store(Bf16* to, F32 x) {
#if defined(__AVX512BF16__)
  write(to, _mm512_cvtneps_pbh(x));
#else
  write(to, __builtin_convertvector(round_to_bf16(x) >> 16, Halves));
#endif
}

// Each lane as a word of two bfloat16, the form that dot-product instructions take.
INLINE F32 pair_bf16(F32 low, F32 high) {
#if defined(__AVX512BF16__)
  const U32 zip = (U32)lane_numbers() * 0x10001 + (16 << 16);  // 0, 16, 1, 17, ...
  return (F32)_mm512_permutexvar_epi16((__m512i)zip, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#else
  return (F32)(round_to_bf16(low) >> 16 | (round_to_bf16(high) & 0xffff0000));
#endif
}
INLINE F32 low_bf16(F32 pairs) { return (F32)((U32)pairs << 16); }
INLINE F32 high_bf16(F32 pairs) { return (F32)((U32)pairs & 0xffff0000); }

INLINE F32 load(const F16* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(read<__m128i>(from));
#else
  // Moved into place, the bits are the value times 2^-112, subnormals included.
  const U32 bits = load_halves(from);
  return (F32)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// Saturates, so that an outlier costs precision and does not turn a sequence into NaN.
INLINE void store(F16* to, F32 x) {
  constexpr float kLargest = 65504;
  x = -max(-max(x, splat(-kLargest)), splat(-kLargest));
#if defined(__AVX512F__)
  write(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const U32 bits = (U32)(x * 0x1p-112f), size = bits & 0x7fffffff;
  const U32 rounded = (size + 0xfff + (size >> 13 & 1)) >> 13;
  write(to, __builtin_convertvector((bits >> 16 & 0x8000) | rounded, Halves));
#endif
}

INLINE F32 load(const int8_t* from) {
#if defined(__AVX512F__)
  return to_float((I32)_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return to_float((I32)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read<Bytes>(from), F32);
#endif
}

INLINE void store_low_bytes(int8_t* to, I32 x) {
#if defined(__AVX512F__)
  write(to, _mm512_cvtepi32_epi8((__m512i)x));  // GCC 12 would convert lane by lane
#elif defined(__AVX2__)
  const I32 gathered = (I32)_mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  write(to, gathered[0]);
  write(to + 4, gathered[4]);
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  write(to, __builtin_convertvector(x, Bytes));
#endif
}

}  // namespace kvrelay::KVRELAY_BUILD
