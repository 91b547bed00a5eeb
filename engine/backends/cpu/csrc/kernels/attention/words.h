// Attention's operands as 16-bit integers, whose products run at twice the rate of float32's.
//
// Each operand is scaled by a norm, so that no sum can leave 32 bits whatever the data. That leaves
// about 12 bits to a typical element, where bfloat16 has 8.
#pragma once

#include "../dots.h"
#include "../multiply.h"

namespace kvrelay::KVRELAY_BUILD {

// AVX-512 without VNNI needs two instructions, on the same two ports as one float32 product.
#if KVRELAY_BF16 || defined(__AVX512VNNI__) || (defined(__AVX2__) && !defined(__AVX512F__))
constexpr bool kHasFastWords = true;
#else
constexpr bool kHasFastWords = false;
#endif

constexpr int kWordLanes = 2 * kLanes;  // 16-bit integers in a vector
constexpr float kLargestWord = 32767;

// The step in which to count a query or a key. It bounds the length, and so by Cauchy-Schwarz the
// product of any two.
template <class T>
INLINE float word_step(const T* row, long dim) {
  F32 squares{};
  for (long d = 0; d < dim; d += kLanes) squares += load(row + d) * load(row + d);
  return __builtin_sqrtf(sum_of(squares) + 1e-36f) * (1 / kLargestWord);
}

// Each lane as a pair of 16-bit integers, rounded to the nearest.
INLINE I16 pair_words(F32 low, F32 high) {
  const I16 lows = (I16)(low + kRounder), highs = (I16)((U32)(high + kRounder) << 16);
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (I16)_mm256_blend_epi16((__m256i)lows, (__m256i)highs, 0xaa);
#else
  return (I16)((U32)lows & 0xffff) | highs;
#endif
}

// The lanes of `first` and then those of `second`, rounded to the nearest.
INLINE I16 join_words(F32 first, F32 second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i mixed = _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second));
  return (I16)_mm256_permute4x64_epi64(mixed, 0xd8);
#else
  const Halves both[] = {__builtin_convertvector((U32)(first + kRounder), Halves),
                         __builtin_convertvector((U32)(second + kRounder), Halves)};
  return read<I16>(both);
#endif
}

// kWordLanes bytes, in order.
INLINE I16 load_words(const int8_t* from) {
#if defined(__AVX512F__)
  return (I16)_mm512_cvtepi8_epi16(read<__m256i>(from));
#elif defined(__AVX2__)
  return (I16)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  using Bytes = int8_t __attribute__((vector_size(kWordLanes)));
  return __builtin_convertvector(read<Bytes>(from), I16);
#endif
}

// Lane i is the pair of low[i] and high[i].
INLINE I16 load_word_pairs(const int8_t* low, const int8_t* high) {
#if defined(__AVX512F__)
  const __m128i a = read<__m128i>(low), b = read<__m128i>(high);
  return (I16)_mm512_cvtepi8_epi16(
      _mm256_set_m128i(_mm_unpackhi_epi8(a, b), _mm_unpacklo_epi8(a, b)));
#elif defined(__AVX2__)
  return (I16)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(_mm_loadu_si64(low), _mm_loadu_si64(high)));
#else
  return pair_words(load(low), load(high));
#endif
}

// dot_words, in sum's register. As with multiply_add, GCC would spill a full tile.
INLINE I32 add_word_products(I32 sum, I16 a, I16 b) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
  I32 products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  return in_register(dot_words(sum, a, b));
#endif
}

// A product whose A and B hold pairs of 16-bit integers. Each sum is multiplied by the scales of
// its row and its column.
struct WordProduct : Product {
  const float *row_scales, *column_scales;
};

// On AVX2 a taller tile is no faster, since the additions limit it and not the loads.
constexpr int kWordTileRows = kRegisters == 16 ? 4 : 8;

// The kTileVectors vectors of columns from `column` on.
template <bool accumulate>
[[gnu::noinline]] void multiply_word_tiles(const WordProduct& p, unsigned column) {
  constexpr int kRows = kWordTileRows;
  const long a_stride = p.a_stride;
  const float* column_scales = p.column_scales + column;
  // From one vector of a tile to the next: along a line, or to the next panel.
  const long b_step = kLanes < kPanelColumns ? kLanes : p.b.panel_stride * kPanelColumns;
  const long c_step = kLanes < kPanelColumns ? kLanes : p.c.panel_stride * kPanelColumns;
  const float *b_begin = p.b.at(0, column), *b_end = p.b.at(p.lines, column);
  float* c = p.c.at(0, column);
  for (long row = 0; row < p.rows; row += kRows, c += kRows * kPanelColumns) {
    const float *a = p.a + row * a_stride, *b = b_begin;
    I32 sums[kRows][kTileVectors] = {};
    do {
      UNROLL for (int line = 0; line < 2; line++, a++, b += kPanelColumns) {
        I16 pairs[kTileVectors];
        UNROLL for (int v = 0; v < kTileVectors; v++) pairs[v] = (I16)load(b + v * b_step);
        UNROLL for (int r = 0; r < kRows; r++) {
          const I16 pair = (I16)splat_word(a + r * a_stride);
          UNROLL for (int v = 0; v < kTileVectors; v++) {
            sums[r][v] = add_word_products(sums[r][v], pair, pairs[v]);
          }
        }
      }
    } while (b < b_end);
    UNROLL for (int r = 0; r < kRows; r++) {
      const F32 row_scale = splat(p.row_scales[row + r]);
      UNROLL for (int v = 0; v < kTileVectors; v++) {
        const F32 sum = to_float(sums[r][v]) * row_scale, scale = load(column_scales + v * kLanes);
        float* to = c + r * kPanelColumns + v * c_step;
        store(to, accumulate ? sum * scale + load(to) : sum * scale);
      }
    }
  }
}

// `p.rows` is a multiple of kWordTileRows, and `p.lines` is even.
inline void multiply_words(const WordProduct& p) {
  for (int column = 0; column < kStripColumns; column += kTileVectors * kLanes) {
    p.accumulate ? multiply_word_tiles<true>(p, column) : multiply_word_tiles<false>(p, column);
  }
}

}  // namespace kvrelay::KVRELAY_BUILD
