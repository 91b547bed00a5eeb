// The matrix product on AMX: eight tile registers of 16 rows by 64 bytes.
#pragma once

#include "multiply.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kTileHeight = 16;

#if KVRELAY_TILES && defined(__AVX512BF16__)

// The tile instructions, for as long as the object lives. They are written as assembly because
// GCC 12's intrinsics do not declare all that they read, and the stores that feed them get dropped.
class Tiles {
 public:
  Tiles() {
    struct alignas(64) {
      uint8_t palette = 1, start_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } static constexpr kConfig;
    asm volatile("ldtilecfg %0" ::"m"(kConfig));
  }
  ~Tiles() { asm volatile("tilerelease"); }

  template <int t>
  INLINE void zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(t));
  }
  template <int t>
  INLINE void load(const void* from, long stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(t) : "memory");
  }
  template <int t>
  INLINE void store(void* to, long stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(t) : "memory");
  }
  template <int c, int a, int b>
  INLINE void add_product(Bf16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b));
  }
  template <int c, int a, int b>
  INLINE void add_product(int8_t) {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b));
  }
};

#else

// A software model of the same instructions, so that any CPU can test the kernels that use them.
class Tiles {
 public:
  template <int t>
  void zero() {
    std::memset(tiles_[t], 0, sizeof tiles_[t]);
  }
  template <int t>
  void load(const void* from, long stride) {
    for (int r = 0; r < kTileHeight; r++) {
      std::memcpy(&tiles_[t][r], static_cast<const char*>(from) + r * stride, sizeof(Line));
    }
  }
  template <int t>
  void store(void* to, long stride) {
    for (int r = 0; r < kTileHeight; r++) write(static_cast<char*>(to) + r * stride, tiles_[t][r]);
  }
  template <int c, int a, int b>
  void add_product(Bf16) {
    for (int r = 0; r < kTileHeight; r++) {
      for (int k = 0; k < kTileHeight; k++) {
        for (int n = 0; n < kPanelColumns; n += kLanes) {
          float* sum = tiles_[c][r].words + n;
          const F32 pairs = read<F32>(tiles_[b][k].words + n);
          write(sum, PairDot::add_product(read<F32>(sum), tiles_[a][r].words + k, pairs));
        }
      }
    }
  }
  template <int c, int a, int b>
  void add_product(int8_t) {
    for (int r = 0; r < kTileHeight; r++) {
      const auto* x = reinterpret_cast<const int8_t*>(tiles_[a][r].words);
      for (int n = 0; n < kPanelColumns; n++) {
        auto sum = read<int32_t>(tiles_[c][r].words + n);
        for (int k = 0; k < 4 * kTileHeight; k++) {
          sum += x[k] * reinterpret_cast<const uint8_t*>(tiles_[b][k / 4].words + n)[k % 4];
        }
        write(tiles_[c][r].words + n, sum);
      }
    }
  }

 private:
  Line tiles_[8][kTileHeight];
};

#endif

// Tiles 0 to 3 are C, 4 and 5 are A, and 6 and 7 are B, so that each load feeds two products.
template <class Element, bool two_high, class Beside>
INLINE void multiply_tiles(Tiles& tiles, const Product p, long row, const Beside& beside) {
  constexpr long kLine = sizeof(Line);
  const long lower = row + kTileHeight, a_stride = p.a_stride * sizeof(float);
  auto begin = [&]<int t>(const Line* c) {
    p.accumulate ? tiles.load<t>(c, kLine) : tiles.zero<t>();
  };
  begin.template operator()<0>(p.c.line(row, 0));
  begin.template operator()<1>(p.c.line(row, kPanelColumns));
  if constexpr (two_high) {
    begin.template operator()<2>(p.c.line(lower, 0));
    begin.template operator()<3>(p.c.line(lower, kPanelColumns));
  }
  _Pragma("GCC unroll 4") for (long k = 0; k < p.lines; k += kTileHeight) {
    tiles.load<4>(p.a + row * p.a_stride + k, a_stride);
    tiles.load<6>(p.b.line(k, 0), kLine);
    tiles.add_product<0, 4, 6>(Element{});
    tiles.load<7>(p.b.line(k, kPanelColumns), kLine);
    tiles.add_product<1, 4, 7>(Element{});
    if constexpr (two_high) {
      tiles.load<5>(p.a + lower * p.a_stride + k, a_stride);
      tiles.add_product<2, 5, 6>(Element{});
      tiles.add_product<3, 5, 7>(Element{});
    }
    beside(k / kTileHeight);
  }
  tiles.store<0>(p.c.line(row, 0), kLine);
  tiles.store<1>(p.c.line(row, kPanelColumns), kLine);
  if constexpr (two_high) {
    tiles.store<2>(p.c.line(lower, 0), kLine);
    tiles.store<3>(p.c.line(lower, kPanelColumns), kLine);
  }
}

// `p.lines` is a multiple of 16, and A and C have room for `p.rows` rounded up to one. With int8,
// B is unsigned, and C holds 32-bit integers. beside(context) is work for the other units, after
// each 16 lines.
template <class Element, class Beside>
INLINE void multiply(Tiles& tiles, const Product& p, const Beside& beside) {
  long row = 0;
  for (; row + kTileHeight < p.rows; row += 2 * kTileHeight) {
    multiply_tiles<Element, true>(tiles, p, row, beside);
  }
  if (row < p.rows) multiply_tiles<Element, false>(tiles, p, row, beside);
}

}  // namespace kvrelay::KVRELAY_BUILD
