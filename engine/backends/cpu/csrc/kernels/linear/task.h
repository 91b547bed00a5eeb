// A block of a linear's rows, and what becomes of its sums.
#pragma once

#include "../multiply.h"
#include "../rowwise.h"
#include "../tiles.h"

namespace kvrelay::KVRELAY_BUILD {

// x is prepared for the method, but its width still counts inputs.
struct Linear {
  Rows out, x;
  const Weight& weight;
  const float* bias;
  Rows residual;
  // If set, `out` has half of the weight's outputs: the activated first half times the second.
  Gate gate = Gate::kNone;
  bool gelu = false;  // whether the sums go through erf_gelu. Then there is no gate

  // A gated strip is a panel of each half, so that a task has both factors.
  long strip_columns() const { return gate == Gate::kNone ? kStripColumns : kPanelColumns; }
  long strips() const { return ceil_div(out.width, strip_columns()); }
  // A strip's first output. Gated strips take the even panels first, as they lie in memory.
  long column_of(long strip) const {
    if (gate == Gate::kNone) return strip * kStripColumns;
    const long evens = ceil_div(out.width, kStripColumns);
    return strip % evens * kStripColumns + strip / evens * kPanelColumns;
  }
  Strip<const Line> weights(long strip) const {
    const long column = column_of(strip);
    const Line* first = weight.panel_of(column);
    if (gate == Gate::kNone) return {first, weight.half_lines()};
    return {first, weight.panel_of(out.width + column) - first};
  }
};

template <F32 activate(F32)>
void write_gated(const Linear& op, Strip<Line> sums, Range rows, long column) {
  for (long i = 0; i < kPanelColumns; i += kLanes) {
    const F32 gate_bias = op.bias ? load(op.bias + column + i) : F32{};
    const F32 up_bias = op.bias ? load(op.bias + op.out.width + column + i) : F32{};
    const Rows out = op.out.part(rows);
    for (long r = 0; r < out.count; r++) {
      const F32 gate = load(sums.at(r, i)) + gate_bias;
      const F32 up = load(sums.at(r, kPanelColumns + i)) + up_bias;
      store(out[r] + column + i, activate(gate) * up);
    }
  }
}

// Finishes some rows of a strip. Row 0 of `sums` is the first of `rows`.
inline void write_out(const Linear& op, Strip<Line> sums, Range rows, long strip) {
  const long first = op.column_of(strip);
  if (op.gate == Gate::kSilu) return write_gated<silu>(op, sums, rows, first);
  if (op.gate == Gate::kGelu) return write_gated<gelu>(op, sums, rows, first);
  const long width = std::min<long>(op.out.width - first, kStripColumns);
  const float* bias = op.bias ? op.bias + first : nullptr;
  const Rows out = op.out.part(rows), residuals = op.residual.part(rows);
  for (long r = 0; r < out.count; r++) {
    const float* residual = residuals.data ? residuals[r] + first : nullptr;
    float* to = out[r] + first;
    for (long i = 0; i < width; i += kLanes) {
      F32 sum = load(sums.at(r, i));
      if (bias) sum += load(bias + i, width - i);
      if (op.gelu) sum = erf_gelu(sum);
      if (residual) sum += load(residual + i, width - i);
      store(to + i, sum, width - i);
    }
  }
}

// A task is a block of rows by a few strips. Its inputs stay in L2.
constexpr long kBlockRows = 192, kBlockStrips = 4;

// The operands and the sums of one task.
class Block {
 public:
  Block(const Linear& op, Range strips) : x(op.x), strips(strips), op_(op) {}
  Strip<const Line> weights(long strip) const { return op_.weights(strip); }
  Strip<Line> sums(long strip) {
    const long height = round_up(x.count, kTileHeight);
    return {lines_ + (strip - strips.begin) * 2 * height, height};
  }
  void clear() { std::fill(lines_, sums(strips.end).lines, Line{}); }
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
      for (long s = strip; s < block.strips.end; s++) {
        write_out(op, block.sums(s), {0, op.x.count}, s);
      }
    }
  }
};

}  // namespace kvrelay::KVRELAY_BUILD
