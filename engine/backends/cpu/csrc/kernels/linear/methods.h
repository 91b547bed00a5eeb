// The ways to multiply a block of rows by packed weights, and the choice among them.
//
// Weights are multiplied straight from their packed form wherever the arithmetic can take it.
// Otherwise a cache-sized piece is widened at a time, and never the whole matrix.
//
// A method takes its inputs in a form of its own: `prepare` writes a row in that form, and rows lie
// `stride` words apart. `compute` does some strips of a Linear that has such rows.
#pragma once

#include "../engines.h"
#include "integer_dot.h"
#include "tile_methods.h"

namespace kvrelay::KVRELAY_BUILD {

// A task is a block of rows by a few strips. Its inputs stay in L2, and a piece of weights in L1.
constexpr long kBlockRows = 192, kBlockStrips = 4, kPieceLines = 192;

// The operands and the sums of one task.
class Block {
 public:
  Block(const Linear& op, Range strips) : x(op.x), strips(strips), op_(op) {}
  Strip<const Line> weights(long strip) const { return op_.weights(strip); }
  Strip<Line> sums(long strip) {
    const long height = round_up(x.count, kTileHeight);
    return {lines_ + (strip - strips.begin) * 2 * height, height};
  }
  const Rows x;  // prepared, but its width still counts inputs
  const Range strips;

 private:
  const Linear& op_;
  Line lines_[kBlockStrips * 2 * kBlockRows];
};

// For a method whose `multiply` fills a block's sums.
template <class Method>
struct ByBlocks : Method {
  static constexpr bool kOnTiles = false;
  static void compute(const Linear& op, Range strips) {
    for (long strip = strips.begin; strip < strips.end; strip += kBlockStrips) {
      Block block(op, {strip, std::min(strip + kBlockStrips, strips.end)});
      Method::multiply(block);
      write_out(op, block.sums(strip), {0, op.x.count}, block.strips);
    }
  }
};

// Calls run(Product) for each strip, whose panels are `lines` long.
template <class Run>
void multiply_directly(Block& block, long lines, const Run& run) {
  const Rows x = block.x;
  for (long s = block.strips.begin; s < block.strips.end; s++) {
    run(Product{x.data, x.stride, block.weights(s), block.sums(s), x.count, lines, false});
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
  static void prepare(const float* x, long inputs, float* to) { std::copy_n(x, inputs, to); }
  static void multiply(Block& block) {
    const Rows x = block.x;
    // With 512-bit vectors, widening takes the ports that multiply. Many rows then share its cost.
    const bool widen_once = kLanes == 16 && Weights::kParts > 1 && x.count > 48;
    if (widen_once || x.width % Weights::kParts) {
      return multiply_widened<Weights, FloatEngine>(block, x.width);
    }
    multiply_directly(block, x.width / Weights::kParts,
                      KVRELAY_BUILD::multiply<Fma<Weights>, true>);
  }
};

template <class Weights>
struct Bf16Method : Bf16Inputs {
  static constexpr bool kTakesFloats = false;
  static void multiply(Block& block) {
    if constexpr (std::is_same_v<Weights, Bfloat16Weights>) {
      multiply_directly(block, words(block.x.width), KVRELAY_BUILD::multiply<PairDot, true>);
    } else {
      multiply_widened<Weights, Bf16Engine>(block, words(block.x.width));
    }
  }
};

template <int bits>
struct IntegerMethod {
  static constexpr bool kTakesFloats = false;
  static long stride(long inputs) {
    return ceil_div(inputs, kGroup) * sizeof(InputGroup) / sizeof(float);
  }
  static void prepare(const float* x, long inputs, float* to) {
    quantize_row(x, inputs, reinterpret_cast<InputGroup*>(to));
  }
  static void multiply(Block& block) {
    const Rows x = block.x;
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      multiply_integers<bits>(reinterpret_cast<const InputGroup*>(x.data), x.count,
                              ceil_div(x.width, kGroup), block.weights(s), block.sums(s));
    }
  }
};

// Calls body with the method that suits weights of `format`, which `rows` rows share.
template <class Body>
void with_method(Format format, long rows, const Body& body) {
  if constexpr (kHasTiles) {
    if (format == Format::kRotatedInt8) return body(TileMethod<RotatedDot>{});
    if (format == Format::kBfloat16 && rows > 4) return body(TileMethod<Bf16Dot>{});
  }
  with_weights(format, [&]<class Weights>(Weights) {
    if constexpr (requires { Weights::kBits; }) {
      // Integer tiles would have to be stored and scaled after every group, half a tile deep.
      if constexpr (kHasTiles) {
        if (rows > 32) return body(ByBlocks<Bf16Method<Weights>>{});
      }
      body(ByBlocks<IntegerMethod<Weights::kBits>>{});
    } else {
      if constexpr (kHasBf16 && !kHasTiles && std::is_same_v<Weights, Bfloat16Weights>) {
        if (rows > 4) return body(ByBlocks<Bf16Method<Weights>>{});
      }
      body(ByBlocks<FloatMethod<Weights>>{});
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
