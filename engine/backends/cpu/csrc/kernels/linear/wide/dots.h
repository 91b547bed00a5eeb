// The integer arithmetic of wide products, and the form of inputs that each kind takes.
//
// A wide product keeps its sums in integers over a whole group of 256 inputs. A Dot is one vector
// of such sums. It takes a run at a time, which is a few words of weights and as many of inputs.
#pragma once

#include "../../../scratch.h"
#include "../../dots.h"
#include "../../multiply.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kBlockWords = 16;  // that a product takes in one turn of its loop

// Weights are stored as unsigned bytes, this much above their value.
constexpr int kByteBias = 128;

// Unsigned bytes of weights times signed bytes of inputs.
struct QuadDot {
  struct Run {
    int8_t codes[16];
  };
  static constexpr int kBlockInputs = 64, kMostRows = kTileRows;

  INLINE void begin(const Run&) {}
  INLINE void add(U32 w, U32 x) { total = in_register(dot_bytes(total, w, x)); }
  INLINE void end(const Run&) {}
  I32 total;
};

// The same without VNNI, where widening each product to 32 bits would take half of the multiplier.
// So a run is summed in 16 bits, as two octets: the first two bytes of each word, and the last two.
// The inputs of an octet are scaled so that its sum fits, and the widening undoes that.
struct OctetDot {
  struct Run {
    int8_t codes[16];
    int16_t starts[2];  // cancel the weights' bias, modulo 2^16
    int16_t multipliers[2];
  };
  static constexpr int kBlockInputs = 64, kMostRows = kRegisters == 32 ? 6 : 3;

  INLINE void begin(const Run& run) { octets = (U16)splat_word(run.starts); }
  INLINE void add(U32 w, U32 x) { octets = in_register(octets + (U16)byte_pairs(w, x)); }
  INLINE void end(const Run& run) {
    total = in_register(dot_words(total, (I16)octets, (I16)splat_word(run.multipliers)));
  }
  I32 total;
  U16 octets;
};

using ByteDot = std::conditional_t<kBytePairsSaturate, OctetDot, QuadDot>;

// What the 4-bit codes in a 16-bit word stand for: step * code + lowest.
struct Levels {
  I16 step, lowest;
};

// Codes of 4 bits times signed bytes. A run's sums fit 16 bits as they are: 16 * 15 * 127 < 2^15.
struct NibbleDot {
  struct Run {
    int8_t codes[32];
    int16_t sums[2];  // of the first two bytes of each word, and of the last two
  };
  static constexpr int kBlockInputs = 64, kMostRows = kRegisters == 32 ? 8 : 5;

  INLINE void begin(const Run&) { halves = I16{}; }
  INLINE void add(U32 w, U32 x) { halves = in_register(halves + byte_pairs(w, x)); }
  INLINE void end(const Run& run, const Levels& levels) {
    total = dot_words(total, halves, levels.step);
    total = dot_words(total, (I16)splat_word(run.sums), levels.lowest);
  }
  I32 total;
  I16 halves;
};

// Signed 16-bit words on both sides.
struct WordDot {
  struct Run {
    int16_t codes[8];
  };
  static constexpr int kBlockInputs = 32, kMostRows = kTileRows;
  // Groups of weights and of inputs are scaled to this norm. So words fit 16 bits, and sums 32.
  static constexpr float kNorm = 32000;

  INLINE void begin(const Run&) {}
  INLINE void add(U32 w, U32 x) { total = in_register(dot_words(total, (I16)w, (I16)x)); }
  INLINE void end(const Run&) {}
  I32 total;
};

// One group of one row. Its product is the weights' scale times (scale * total + offset).
template <class Dot>
struct alignas(Line) WideInputs {
  static constexpr int kBlocks = kWideGroup / Dot::kBlockInputs;
  static constexpr int kRunWords = sizeof(Dot::Run::codes) / 4,
                       kBlockRuns = kBlockWords / kRunWords;
  // The words from one row to the next.
  static long stride(long inputs) {
    static_assert(sizeof(WideInputs) <= kWideInputBytes);
    return padded_width(ceil_div(inputs, kWideGroup) * sizeof(WideInputs) / sizeof(float));
  }

  typename Dot::Run runs[kBlocks * kBlockRuns];
  float scale, offset;
};

}  // namespace kvrelay::KVRELAY_BUILD
