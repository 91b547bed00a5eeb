// The ways to multiply a block of rows by packed weights, and the choice among them.
//
// Weights are multiplied straight from their packed form wherever the arithmetic can take it.
// Otherwise a cache-sized piece is widened at a time, and never the whole matrix.
//
// A method takes its inputs in a form of its own: `prepare` writes a row in that form, and rows lie
// `stride` words apart. `compute` does some strips of a Linear that has such rows.
#pragma once

#include "../engines.h"
#include "grouped.h"
#include "tile_methods.h"
#include "wide/product.h"
#include "widened_codes.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr long kPieceLines = 192;  // of a widened piece, which stays in L1

// Multiplies each strip, whose panels are `lines` long, from its packed form.
template <class Dot>
void multiply_directly(Block& block, long lines) {
  const Rows x = block.x;
  for (long s = block.strips.begin; s < block.strips.end; s++) {
    multiply<Dot, true>({x.data, x.stride, block.weights(s), block.sums(s), x.count, lines, false},
                        [&](Range rows) { block.finish_tile(s, rows); });
  }
}

// Turns `lines` lines' worth of a strip, from line `first` on, into the engine's own type.
template <class Weights, class Engine>
void widen(Strip<const Line> packed, long first, long lines, Strip<Line> to) {
  constexpr int kStep =
      Weights::kParts / Engine::kPerWord;  // the weights are padded to whole steps
  for (long k = 0; k < lines; k += kStep) {
    UNROLL for (int column = 0; column < kStripColumns; column += kLanes) {
      const Line* from = packed.line((first + k) / kStep * Weights::kLines, column);
      F32 words[kStep];
      UNROLL for (int j = 0; j < kStep; j++) {
        F32 values[Engine::kPerWord];
        UNROLL for (int i = 0; i < Engine::kPerWord; i++) {
          values[i] = Weights::values(from, column % kPanelColumns, j * Engine::kPerWord + i);
        }
        words[j] = Engine::words(values);
      }
      UNROLL for (int j = 0; j < kStep; j++) store(to.at(k + j, column), words[j]);
    }
  }
}

// A row of the block's inputs is `words` long.
template <class Weights, class Engine>
void multiply_widened(Block& block, long words) {
  Engine engine;
  Line piece[2 * kPieceLines];
  const Rows x = block.x;
  for (long word = 0; word < words; word += kPieceLines) {
    const long lines = std::min(kPieceLines, words - word);
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      widen<Weights, Engine>(block.weights(s), word, lines, {piece, kPieceLines});
      engine.run(
          {x.data + word, x.stride, {piece, kPieceLines}, block.sums(s), x.count, lines, word > 0});
    }
  }
}

template <class Weights>
struct FloatMethod {
  static constexpr bool kTakesFloats = true;  // at any stride, so `prepare` only gathers rows
  static long stride(long inputs) { return padded_width(inputs); }
  static void prepare(const Weight& weight, const float* x, float* to) {
    std::copy_n(x, weight.inputs, to);
  }
  static void multiply(Block& block) {
    const Rows x = block.x;
    // With 512-bit vectors, widening takes the ports that multiply. Many rows then share its cost.
    const bool widen_once = kLanes == 16 && Weights::kParts > 1 && x.count > 48;
    if (widen_once || x.width % Weights::kParts) {
      return multiply_widened<Weights, FloatEngine>(block, x.width);
    }
    multiply_directly<Fma<Weights>>(block, x.width / Weights::kParts);
  }
};

template <class Weights>
struct Bf16Method : Bf16Inputs {
  static constexpr bool kTakesFloats = false;
  static void multiply(Block& block) {
    if constexpr (std::is_same_v<Weights, Bfloat16Weights>) {
      multiply_directly<PairDot>(block, words(block.x.width));
    } else {
      multiply_widened<Weights, Bf16Engine>(block, words(block.x.width));
    }
  }
};

template <class Weights>
struct GroupedMethod {
  static constexpr bool kTakesFloats = false;
  static long stride(long inputs) {
    return ceil_div(inputs, kGroup) * sizeof(InputGroup) / sizeof(float);
  }
  static void prepare(const Weight& weight, const float* x, float* to) {
    quantize_row<Weights>(x, weight.inputs, reinterpret_cast<InputGroup*>(to));
  }
  static void multiply(Block& block) {
    const Rows x = block.x;
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      multiply_integers<Weights>(reinterpret_cast<const InputGroup*>(x.data), x.count,
                                 ceil_div(x.width, kGroup), block.weights(s), block.sums(s));
    }
  }
};

template <class Few, class Many>
struct Methods {};

// Returns the method for few rows of some weights, and the one for many.
template <class Weights>
constexpr auto methods_for(Weights) {
  using Floats = ByBlocks<FloatMethod<Weights>>;
  if constexpr (std::is_same_v<Weights, Float32Weights>) {
    return Methods<Floats, Floats>{};
  } else if constexpr (!std::is_same_v<Weights, Bfloat16Weights> || !kHasBf16) {
    return Methods<Floats, ByBlocks<PieceMethod<FloatsAsWords<Weights>>>>{};
  } else if constexpr (kHasTiles) {
    return Methods<Floats, TileMethod<Bf16Dot>>{};
  } else {
    return Methods<Floats, ByBlocks<Bf16Method<Weights>>>{};
  }
}

// Integer tiles would have to be stored and scaled after every group, half a tile deep.
template <int bits>
constexpr auto methods_for(QuantizedWeights<bits>) {
  using Grouped = ByBlocks<GroupedMethod<QuantizedWeights<bits>>>;
  using Widened = ByBlocks<Bf16Method<QuantizedWeights<bits>>>;
  return Methods<Grouped, std::conditional_t<kHasTiles, Widened, Grouped>>{};
}

// Q8_0 would lose much of its precision in wide groups.
template <Format format, class Codes, int run, bool has_minimums>
constexpr auto methods_for(BlockWeights<format, Codes, run, has_minimums> weights) {
  using Weights = decltype(weights);
  using Grouped = ByBlocks<GroupedMethod<Weights>>;
  if constexpr (format == Format::kQ8_0) {
    return Methods<Grouped,
                   std::conditional_t<kHasTiles, ByBlocks<Bf16Method<Weights>>, Grouped>>{};
  } else if constexpr (kHasTiles) {
    return Methods<Grouped, TileMethod<WidenedDot<Weights>>>{};
  } else {
    return Methods<Grouped, ByBlocks<WidenedMethod<Weights>>>{};
  }
}

template <class Weights, class Streamed = Weights>
using RotatedMethods = Methods<
    ByBlocks<StreamedMethod<Streamed>>,
    std::conditional_t<kHasTiles, TileMethod<RotatedDot<Weights>>, ByBlocks<PieceMethod<Weights>>>>;

// Without VNNI, the codes multiply as fast as the bytes would, and need no widening.
using StreamedInt4 = std::conditional_t<kBytePairsSaturate, Int4Codes, RotatedInt4>;

// Calls body with the method for `rows` rows that share a weight.
template <class Body>
void with_method(const Weight& weight, long rows, const Body& body) {
  auto choose = [&]<class Few, class Many>(Methods<Few, Many>) {
    rows < weight.crossover ? body(Few{}) : body(Many{});
  };
  if (weight.format == Format::kRotatedInt8) return choose(RotatedMethods<RotatedInt8>{});
  if (weight.format == Format::kRotatedInt4)
    return choose(RotatedMethods<RotatedInt4, StreamedInt4>{});
  with_weights(weight.format, [&](auto weights) { choose(methods_for(weights)); });
}

}  // namespace kvrelay::KVRELAY_BUILD
