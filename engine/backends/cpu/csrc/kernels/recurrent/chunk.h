// The chunked form, for prefill. It meets the state once for 16 tokens, in matrix products.
//
// Let S be the state before the chunk, kept[t] the decay from there to token t, and fade[t][s] the
// decay from token s to token t. The steps of head.h then unroll into:
//
//   recalled[t] = kept[t] key[t] S   + sum over s <  t of fade[t][s] (key[t] . key[s]) update[s]
//   out[t]      = kept[t] query[t] S + sum over s <= t of fade[t][s] (query[t] . key[s]) update[s]
//   new S       = kept[last] S       + sum over s      of fade[last][s] outer(key[s], update[s])
//
// Only the delta rule needs `recalled`. Its token costs three multiplications for each element of
// the state, and Mamba's two. Longer chunks would save none of them, and would add to the sums.
#pragma once

#include "head.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kChunk = kPanelColumns;  // tokens, so that a Line has a float for each

// A float32 product whose B and C are one panel or two wide.
inline void multiply_panels(const Product& product, long columns) {
  using Dot = Fma<Float32Weights>;
  if (columns == kStripColumns) return multiply<Dot, false>(product);
  for_row_tiles<kTileRows>(product.rows, [&](long row, auto rows) {
    multiply_tile<Dot, false, rows, kPanelColumns / kLanes>(product, row, 0);
  });
}

template <Rule rule>
class Chunk {
 public:
  // Prepares all that does not depend on the state. Fewer than kChunk rows are padded with tokens
  // that change nothing.
  Chunk(const RecurrentHead<rule>& head, Range rows) : head_(head), rows_(rows) {
    read_queries_and_keys();
    transpose_keys();
    multiply_panels(probing({keys_by_channel_, 0}, {scores_, 0}), kPanelColumns);
    fade_scores();
  }

  // Writes the rows' results, and updates the head's state in place.
  void advance(float* state) const {
    const long dim = head_.key_dim();
    for (long column = head_.columns.begin; column < head_.columns.end; column += kStripColumns) {
      const long width = std::min<long>(kStripColumns, head_.columns.end - column);
      float* floats = state + head_.offset_of(column);
      Line* strip = reinterpret_cast<Line*>(floats);
      Line probed[2 * kProbes], updates[2 * kChunk];
      multiply_panels(probing({strip, dim}, {probed, kProbes}), width);
      for (int i = 0; i < width; i += kLanes) {
        solve(column + i, Strip<Line>{probed, kProbes}.at(0, i),
              Strip<Line>{updates, kChunk}.at(0, i));
      }
      const float kept = kept_[kChunk - 1];
      for (long i = 0; i < dim * width; i += kLanes) store(floats + i, load(floats + i) * kept);
      multiply_panels({.a = keys_by_channel_[0].words,
                       .a_stride = kChunk,
                       .b = {updates, kChunk},
                       .c = {strip, dim},
                       .rows = dim,
                       .lines = kChunk,
                       .accumulate = true},
                      width);
    }
  }

 private:
  // The rows that are multiplied by the state: the queries, and for the delta rule the keys too.
  static constexpr int kProbes = rule == Rule::kDelta ? 2 * kChunk : kChunk;
  static constexpr long kStride = padded_width(kMaxRecurrentDim);

  // Describes c = probes * b.
  Product probing(Strip<const Line> b, Strip<Line> c) const {
    return {queries_and_keys_[0], kStride, b, c, kProbes, head_.key_dim(), /*accumulate=*/false};
  }

  void read_queries_and_keys() {
    for (long t = 0; t < kChunk; t++) {
      float *query = queries_and_keys_[t], *key = queries_and_keys_[kChunk + t];
      if (t < rows_.size()) {
        head_.read_query(rows_.begin + t, query);
        head_.read_key(rows_.begin + t, key);
        head_.prefetch_row(std::min(rows_.end + t, head_.all_out.count - 1));
      } else {
        std::fill_n(query, head_.key_dim(), 0);
        std::fill_n(key, head_.key_dim(), 0);
      }
    }
  }

  void transpose_keys() {
    for (long channel = 0; channel < head_.key_dim(); channel += kLanes) {
      for (int t = 0; t < kChunk; t += kLanes) {
        F32 block[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) {
          block[i] = load(queries_and_keys_[kChunk + t + i] + channel);
        }
        transpose(block);
        UNROLL for (int i = 0; i < kLanes; i++) {
          store(keys_by_channel_[channel + i].words + t, block[i]);
        }
      }
    }
  }

  // Multiplies the decays up, since differences of their summed logarithms would lose precision.
  void fade_scores() {
    float kept = 1;
    std::fill_n(fade_, kChunk, 0);
    for (int t = 0; t < kChunk; t++) {
      const Gates gates = t < rows_.size() ? head_.gates(rows_.begin + t) : Gates{1, 0};
      kept = kept * gates.decay < kLeastDecay ? 0 : kept * gates.decay;
      kept_[t] = kept;
      strengths_[t] = gates.strength;
      for (int s = 0; s < kChunk; s += kLanes) {
        F32 fade = load(fade_ + s) * gates.decay;
        fade = fade < kLeastDecay ? F32{} : fade;
        fade = lane_numbers() + s == t ? splat(1) : fade;
        store(fade_ + s, fade);
        for (int probe = t; probe < kProbes; probe += kChunk) {
          store(scores_[probe].words + s, load(scores_[probe].words + s) * fade);
        }
      }
    }
  }

  // Goes through the tokens for one vector of columns. It writes their results, and their updates
  // as they have faded by the chunk's end. Both arrays have a Line for each row.
  void solve(long column, const float* probed, float* faded_updates) const {
    F32 updates[kChunk];
    UNROLL for (int t = 0; t < kChunk; t++) {
      const bool is_real = t < rows_.size();
      const F32 value = is_real ? load(head_.value(rows_.begin + t) + column) : F32{};
      F32 update = value;
      if constexpr (rule == Rule::kDelta) {
        update -= kept_[t] * load(probed + (kChunk + t) * kPanelColumns);
        UNROLL for (int s = 0; s < t; s++) update -= scores_[kChunk + t].words[s] * updates[s];
      }
      updates[t] = update * strengths_[t];
      store(faded_updates + t * kPanelColumns, updates[t] * fade_[t]);
      F32 result = kept_[t] * load(probed + t * kPanelColumns) + head_.skipped(value);
      UNROLL for (int s = 0; s <= t; s++) result += scores_[t].words[s] * updates[s];
      if (is_real) store(head_.out(rows_.begin + t) + column, result);
    }
  }

  const RecurrentHead<rule>& head_;
  const Range rows_;
  alignas(64) float queries_and_keys_[2 * kChunk][kStride];
  Line keys_by_channel_[kMaxRecurrentDim];
  Line scores_[kProbes];  // fade[t][s] times the product of probe t and key s
  float fade_[kChunk];    // fade[last]
  float kept_[kChunk], strengths_[kChunk];
};

}  // namespace kvrelay::KVRELAY_BUILD
