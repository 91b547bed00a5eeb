// Integer dot products within each 32-bit lane, on whatever instructions the build has.
#pragma once

#include "vec.h"

namespace kvrelay::KVRELAY_BUILD {

// x86 without VNNI multiplies bytes into 16-bit sums of two products, which saturate. Of the
// software models, AVX-512's is like that too, and AMX's is not.
#if KVRELAY_LANES > 4 && !KVRELAY_TILES && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
constexpr bool kBytePairsSaturate = true;
#else
constexpr bool kBytePairsSaturate = false;
#endif

INLINE U32 splat_word(const void* from) { return read<uint32_t>(from) + U32{}; }

// Stops the compiler from regrouping a chain of integer sums into a tree, which would spill.
template <class T>
INLINE T in_register(T value) {
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

// Replaces each byte, which is below 16, by that entry of the table.
INLINE U32 look_up(const uint8_t (&table)[16], U32 bytes) {
#if defined(__AVX512F__)
  return (U32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)bytes);
#elif defined(__AVX2__)
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(table)),
                                  (__m256i)bytes);
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  Bytes entries = (Bytes)bytes;
  for (int i = 0; i < 4 * kLanes; i++) entries[i] = table[entries[i]];
  return (U32)entries;
#endif
}

// sum + a[0] * b[0] + a[1] * b[1], for the two signed 16-bit words of each lane.
INLINE I32 dot_words(I32 sum, I16 a, I16 b) {
#if defined(__AVX512VNNI__)
  return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  return (I32)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(__AVX512F__)
  return sum + (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return sum + (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#else
  auto low = [](I16 words) { return (I32)((U32)words << 16) >> 16; };
  return sum + low(a) * low(b) + ((I32)a >> 16) * ((I32)b >> 16);
#endif
}

// a[0] * b[0] + a[1] * b[1] in each 16-bit word, for unsigned bytes a and signed bytes b.
// The caller sees to it that the sum fits.
INLINE I16 byte_pairs(U32 a, U32 b) {
#if defined(__AVX512F__)
  return (I16)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (I16)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  return (I16)((U16)a & 0xff) * ((I16)((U16)b << 8) >> 8) + (I16)((U16)a >> 8) * ((I16)b >> 8);
#endif
}

// sum + a[0] * b[0] + ... + a[3] * b[3], for unsigned bytes a and signed bytes b.
// With kBytePairsSaturate, each half of that must fit 16 bits.
INLINE I32 dot_bytes(I32 sum, U32 a, U32 b) {
#if defined(__AVX512VNNI__)
  return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#elif defined(__AVXVNNI__)
  return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  if constexpr (kBytePairsSaturate) return dot_words(sum, byte_pairs(a, b), 1 + I16{});
  auto widen = [](I16 words) { return ((I32)((U32)words << 16) >> 16) + ((I32)words >> 16); };
  sum += widen((I16)((U16)a & 0xff) * ((I16)((U16)b << 8) >> 8));
  return sum + widen((I16)((U16)a >> 8) * ((I16)b >> 8));
#endif
}

}  // namespace kvrelay::KVRELAY_BUILD
