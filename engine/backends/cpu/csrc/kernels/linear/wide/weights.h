// Reads packed weights as the integers of a wide product. packing.py describes the layouts.
//
// A product reads a group as a line of scales and then blocks. `word(block, column, k)` is word k
// of a block, for the kLanes columns from `column` on. `widen` writes a group as PlainWords.
#pragma once

#include "../../multiply.h"
#include "dots.h"
#include "inputs.h"

namespace kvrelay::KVRELAY_BUILD {

// Words that lie as a Dot takes them.
template <class WordsOf>
struct PlainWords {
  using Dot = WordsOf;
  static constexpr int kBlockLines = kBlockWords;
  static constexpr int kGroupLines = 1 + WideInputs<Dot>::kBlocks * kBlockLines;
  INLINE static U32 word(const Line* block, int column, int k) {
    return read<U32>(block[k].words + column);
  }
};

using RotatedInt8 = PlainWords<ByteDot>;

// Rotated int4 as its codes, and the levels that 16 of them share.
struct Int4Codes {
  using Dot = NibbleDot;
  static constexpr int kBlockLines = lines_per_block(Format::kRotatedInt4);
  static constexpr int kGroupLines = 1 + WideInputs<Dot>::kBlocks * kBlockLines;

  INLINE static U32 word(const Line* block, int column, int k) {
    return read<U32>(block[1 + k / 2].words + column) >> (k % 2 * 4) & 0x0f0f0f0f;
  }
  INLINE static Levels levels(const Line* block, int column, int k) {
    const U16 header = read<U16>(block->words + column) >> (k / 8 * 8);
    const U16 step = header & 15, twice_zero = (header >> 4 & 15) + kLowestTwiceZero;
    return {(I16)step, -(I16)(step * twice_zero >> 1)};
  }
};

// The same as the bytes that the codes stand for.
struct RotatedInt4 : Int4Codes {
  using Dot = ByteDot;

  // Both bytes of a 16-bit word are worked out at once. Neither carries, since both fit a byte.
  INLINE static U32 word(const Line* block, int column, int k) {
    const auto [step, lowest] = levels(block, column, k);
    const U16 codes = (U16)Int4Codes::word(block, column, k);
    return (U32)(codes * (U16)step + (U16)(lowest + kByteBias) * 0x101);
  }

  static void widen(const Line* from, long blocks, Line* to) {
    *to++ = *from++;
    for (long b = 0; b < blocks; b++, from += kBlockLines, to += kBlockWords) {
      UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) {
        const Line* __restrict block = from;
        Line* __restrict wide = to;
        UNROLL for (int k = 0; k < kBlockWords; k++) {
          store(wide[k].words + column, (F32)word(block, column, k));
        }
      }
    }
  }
};

// 16-bit floats, rounded to words. Their error is about a tenth of that of bfloat16 itself.
template <class Floats>
struct FloatsAsWords {
  using Dot = WordDot;
  static constexpr int kBlockLines = kBlockWords;
  static constexpr int kGroupLines = WideInputs<Dot>::kBlocks * kBlockLines;

  static void widen(const Line* from, long blocks, Line* to) {
    const long lines = blocks * kBlockLines;
    for (int column = 0; column < kPanelColumns; column += kLanes) {
      const F32 scale = norms(from, lines, column) * (1 / Dot::kNorm), inverse = 1 / scale;
      store(to->words + column, scale);
      for (long k = 0; k < lines; k++) {
        const U32 low = (U32)(Floats::values(from + k, column, 0) * inverse + kRounder);
        const U32 high = (U32)(Floats::values(from + k, column, 1) * inverse + kRounder);
        store(to[1 + k].words + column, (F32)((low & 0xffff) | high << 16));
      }
    }
  }

 private:
  INLINE static F32 norms(const Line* from, long lines, int column) {
    F32 squares[8] = {};
    for (long k = 0; k < lines; k += 4) {
      UNROLL for (int i = 0; i < 8; i++) {
        const F32 value = Floats::values(from + k + i / 2, column, i % 2);
        squares[i] += value * value;
      }
    }
    F32 sum = splat(kSmallestScale);
    UNROLL for (int i = 0; i < 8; i++) sum += squares[i];
    UNROLL for (int i = 0; i < kLanes; i++) sum[i] = __builtin_sqrtf(sum[i]);
    return sum;
  }
};

// Room for a strip's weights over a few groups, as PlainWords.
template <class Weights, long most_groups>
class Piece {
 public:
  using Words = PlainWords<typename Weights::Dot>;
  static constexpr long kGroupBlocks = WideInputs<typename Weights::Dot>::kBlocks;

  // Returns the first `blocks` blocks of `packed`, which are widened into this piece if need be.
  Strip<const Line> of(Strip<const Line> packed, long blocks) {
    if constexpr (std::is_same_v<Weights, Words>) {
      return packed;
    } else {
      for (long panel = 0; panel < 2; panel++) {
        for (long g = 0; g * kGroupBlocks < blocks; g++) {
          Weights::widen(packed.line(g * Weights::kGroupLines, panel * kPanelColumns),
                         std::min(kGroupBlocks, blocks - g * kGroupBlocks),
                         lines_[panel] + g * Words::kGroupLines);
        }
      }
      return {lines_[0], most_groups * Words::kGroupLines};
    }
  }

 private:
  Line lines_[2][most_groups * Words::kGroupLines];
};

}  // namespace kvrelay::KVRELAY_BUILD
