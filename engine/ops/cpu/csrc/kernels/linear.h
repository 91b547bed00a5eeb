// out = x * weight^T + bias + residual, for one row to thousands.
//
// Weights are multiplied straight from their packed form wherever the arithmetic can take it.
// Otherwise a cache-sized piece is widened at a time, and never the whole matrix.
#pragma once

#include "../kernels.h"
#include "engines.h"
#include "integer_dot.h"
#include "rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

// A task is a block of rows by a few strips. Its inputs stay in L2, and a piece of weights in L1.
constexpr long kBlockRows = 192, kBlockStrips = 4, kPieceLines = 192;

struct Linear {
  Rows out, x;
  const Weight& weight;
  const float* bias;
  Rows residual;

  Strip<const Line> strip(long index) const {
    return {weight.panel_of(index * kStripColumns), weight.half_lines()};
  }
};

// The sums of one task, before they go to `out`.
class Block {
 public:
  Block(Range rows, Range strips) : rows(rows), strips(strips) {}
  Strip<Line> sums(long strip) {
    const long height = round_up(rows.size(), kTileHeight);
    return {lines_ + (strip - strips.begin) * 2 * height, height};
  }
  void finish(const Linear& op) {
    const long first = strips.begin * kStripColumns;
    const long width = std::min(op.out.width - first, strips.size() * kStripColumns);
    const Strip<Line> all = sums(strips.begin);
    for (long r = rows.begin; r < rows.end; r++) {
      const float* bias = op.bias ? op.bias + first : nullptr;
      const float* residual = op.residual.data ? op.residual[r] + first : nullptr;
      float* to = op.out[r] + first;
      for (long i = 0; i < width; i += kLanes) {
        F32 sum = load(all.at(r - rows.begin, i));
        if (bias) sum += load(bias + i, width - i);
        if (residual) sum += load(residual + i, width - i);
        store(to + i, sum, width - i);
      }
    }
  }
  const Range rows, strips;

 private:
  Line lines_[kBlockStrips * 2 * kBlockRows];
};

// Shares out the blocks, and calls compute(Block&) to fill each.
template <class Compute>
void for_blocks(const Step& step, const Linear& op, const Compute& compute) {
  const long strips = ceil_div(op.out.width, kStripColumns);
  const long row_blocks = ceil_div(op.x.count, kBlockRows);
  const long height = round_up(ceil_div(op.x.count, row_blocks), kTileHeight);
  // A claim of many rows is kept short, because a borrowed core is given back between claims.
  const long most = std::max(kBlockStrips, kBlockStrips * kBlockRows / op.x.count);
  step.pool.run(ceil_div(op.x.count, height) * strips, most, [&](Range tiles) {
    for (long tile = tiles.begin; tile < tiles.end;) {
      const long row = tile / strips * height, strip = tile % strips;
      const long count = std::min({kBlockStrips, strips - strip, tiles.end - tile});
      Block block({row, std::min(row + height, op.x.count)}, {strip, strip + count});
      compute(block);
      block.finish(op);
      tile += count;
    }
  });
}

// `a` is x as `run(Product)` takes it, and its width counts lines of weights.
template <class Run>
void multiply_directly(Block& block, const Linear& op, Rows a, const Run& run) {
  for (long s = block.strips.begin; s < block.strips.end; s++) {
    run(Product{a[block.rows.begin], a.stride, op.strip(s), block.sums(s), block.rows.size(),
                a.width, false});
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

// `a` is x as the engine takes it, and its width counts words.
template <class Weights, class Engine>
void multiply_widened(Block& block, const Linear& op, Rows a) {
  Engine engine;
  Line piece[2 * kPieceLines];
  for (long word = 0; word < a.width; word += kPieceLines) {
    const long lines = std::min(kPieceLines, a.width - word);
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      widen<Weights, Engine>(op.strip(s), word, lines, {piece, kPieceLines});
      engine.run({a[block.rows.begin] + word,
                  a.stride,
                  {piece, kPieceLines},
                  block.sums(s),
                  block.rows.size(),
                  lines,
                  word > 0});
    }
  }
}

// Copies x to the scratch as pairs of bfloat16, padded with zeros to whole groups.
inline Rows narrow_to_bf16(const Step& step, Rows x) {
  const long words = round_up(x.width, kGroup) / 2;
  const Rows pairs{static_cast<float*>(step.scratch), x.count, words, words + kPanelColumns};
  for_rows(step, x.count, [&](long r) {
    for (long i = 0; i < 2 * words; i += kLanes) {
      store(reinterpret_cast<Bf16*>(pairs[r]) + i, load(x[r] + i, x.width - i));
    }
  });
  return pairs;
}

template <class Weights>
void linear_for(const Step& step, const Linear& op, Weights) {
  const Rows x = op.x;
  if constexpr (kHasBf16 && std::is_same_v<Weights, Bfloat16Weights>) {
    if (x.count > 4) {
      const Rows a = narrow_to_bf16(step, x);
      return for_blocks(step, op, [&](Block& block) {
        Bf16Engine engine;
        multiply_directly(block, op, a, [&](const Product& p) { engine.run<true>(p); });
      });
    }
  }
  // With 512-bit vectors, widening takes the ports that multiply. Many rows then share its cost.
  const bool widen_once = kLanes == 16 && Weights::kParts > 1 && x.count > 48;
  if (!widen_once && x.width % Weights::kParts == 0) {
    const Rows a{x.data, x.count, x.width / Weights::kParts, x.stride};
    return for_blocks(step, op, [&](Block& block) {
      multiply_directly(block, op, a, multiply<Fma<Weights>, true>);
    });
  }
  for_blocks(step, op, [&](Block& block) { multiply_widened<Weights, FloatEngine>(block, op, x); });
}

template <int bits>
void linear_for(const Step& step, const Linear& op, QuantizedWeights<bits>) {
  const Rows x = op.x;
  // Integer tiles would have to be stored and scaled after every group, which is half a tile deep.
  if constexpr (kHasTiles) {
    if (x.count > 32) {
      const Rows a = narrow_to_bf16(step, x);
      return for_blocks(step, op, [&](Block& block) {
        multiply_widened<QuantizedWeights<bits>, Bf16Engine>(block, op, a);
      });
    }
  }
  const long groups = op.weight.groups();
  auto* inputs = static_cast<InputGroup*>(step.scratch);
  for_rows(step, x.count, [&](long r) { quantize_row(x[r], x.width, inputs + r * groups); });
  for_blocks(step, op, [&](Block& block) {
    for (long s = block.strips.begin; s < block.strips.end; s++) {
      multiply_integers<bits>(inputs + block.rows.begin * groups, block.rows.size(), groups,
                              op.strip(s), block.sums(s));
    }
  });
}

inline void linear(const Step& step, Rows out, Rows x, const Weight& weight, const float* bias,
                   Rows residual) {
  const Linear op{out, x, weight, bias, residual};
  with_weights(weight.format, [&](auto weights) { linear_for(step, op, weights); });
}

}  // namespace kvrelay::KVRELAY_BUILD
