// Prefill attention's two products, keys by queries and values by weights, in each kind of number.
//
// A class here lays out a tile's queries and one block of KV as its products want them. It keeps
// them on the stack: up to 1.3 MB, of which a head of 64 touches a fifth.
#pragma once

#include "../engines.h"
#include "kv_rows.h"
#include "words.h"

namespace kvrelay::KVRELAY_BUILD {

// Each block of keys is laid out once for a tile, which then costs a few percent of the arithmetic.
constexpr long kBlockKeys = (kHasTiles ? 4 : 3) * kRun;
// A tile of wider heads has half of the columns, and so still fits the stack and the L2 cache.
constexpr long kWideHeadDim = kMaxHeadDim / 2;

// Up to kBlockKeys positions of one KV head, in whole runs. Those that no query sees are null.
template <class T>
struct KvBlock {
  const T *keys[kBlockKeys], *values[kBlockKeys];
  long count;
};

// Writes kLanes rows of `words` words as the kLanes columns from `column` on.
INLINE void transpose_queries(const float* rows, long words, Strip<Line> to, long column) {
  for (long word = 0; word < words; word += kLanes) {
    F32 square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(rows + i * words + word);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; i++) store(to.at(word + i, column), square[i]);
  }
}

// Fills `to`, [dim, stride], from words_at(word, d), which has a word for each of kLanes channels.
template <class WordsAt>
INLINE void transpose_values(long words, long d, float* to, long stride, const WordsAt& words_at) {
  for (long word = 0; word < words; word += kLanes) {
    F32 square[kLanes];
    UNROLL for (int i = 0; i < kLanes; i++) square[i] = words_at(word + i);
    transpose(square);
    UNROLL for (int i = 0; i < kLanes; i++) store(to + (d + i) * stride + word, square[i]);
  }
}

// kLanes channels of a row, or zeros if it is null.
template <class T>
INLINE F32 channels_of(const T* row, long d, long dim) {
  return row ? load(row + d) * scale_of(row, dim) : F32{};
}

// In float32 or bfloat16, as the engine has it.
template <class T, class Engine>
class FloatProducts {
 public:
  static constexpr long kColumns = kHasTiles ? 384 : 192;
  // Keys are taken in multiples of this. Only tiles need their whole depth.
  static constexpr int kKeyStep = kHasTiles ? Engine::kDepth : Engine::kPerWord;

  explicit FloatProducts(long dim) : dim_(dim), words_(round_up(dim, kDepth) / kPerWord) {}

  // Columns come in order, in whole vectors.
  void load_query(long column, const float* query, float scale) {
    narrow(query, scale, keys_ + column % kLanes * words_);
    if ((column + 1) % kLanes) return;
    transpose_queries(keys_, words_, {queries_t_, words_}, column + 1 - kLanes);
  }

  void load_block(const KvBlock<T>& block) {
    for (long key = 0; key < block.count; key++) copy_key(block.keys[key], keys_ + key * words_);
    for (long d = 0; d < dim_; d += kLanes) {
      transpose_values(block.count / kPerWord, d, values_t_, kBlockWords,
                       [&](long word) { return value_words(block.values + word * kPerWord, d); });
    }
  }

  void score(long column, long keys, Strip<Line> scores) {
    const Strip<const Line> queries{queries_t_ + column / kPanelColumns * words_, words_};
    engine_.run({keys_, words_, queries, scores, keys, words_, false});
  }

  // Turns one vector of columns' scores into weights below `maximum`, in place. Returns their sums.
  INLINE F32 weigh(float* scores, int /*lane*/, long keys, F32 /*highest*/, F32 maximum) {
    F32 totals[kPerWord] = {};
    for (long word = 0; word < keys / kPerWord; word++) {
      F32 weights[kPerWord];
      UNROLL for (int i = 0; i < kPerWord; i++) {
        const F32 exponent = load(scores + (word * kPerWord + i) * kPanelColumns) - maximum;
        weights[i] = kPerWord == 2 ? rough_exp2(exponent) : exp2(exponent);
        totals[i] += weights[i];
      }
      store(scores + word * kPanelColumns, Engine::words(weights));
    }
    return kPerWord == 2 ? totals[0] + totals[kPerWord - 1] : totals[0];
  }

  void add_values(long keys, Strip<const Line> weights, Strip<Line> outputs, bool accumulate) {
    engine_.run({values_t_, kBlockWords, weights, outputs, dim_, keys / kPerWord, accumulate});
  }

 private:
  using Element = typename Engine::Element;
  static constexpr int kPerWord = Engine::kPerWord, kDepth = Engine::kDepth;
  static constexpr long kBlockWords = kBlockKeys / kPerWord;

  // Stores a row as words_ words, or zeros if it is null.
  template <class From>
  void narrow(const From* from, float scale, float* to) const {
    for (long d = 0; d < words_ * kPerWord; d += kLanes) {
      const F32 part = d < dim_ ? channels_of(from, d, dim_) * scale : F32{};
      store(reinterpret_cast<Element*>(to) + d, part);
    }
  }

  void copy_key(const T* key, float* to) const {
    if (!std::is_same_v<T, Element> || !key || dim_ % kDepth) return narrow(key, 1, to);
    for (long word = 0; word < words_; word += kLanes) {
      store(to + word, read<F32>(key + word * kPerWord));
    }
  }

  // A word for each of kLanes channels, from kPerWord positions.
  INLINE F32 value_words(const T* const* values, long d) const {
    if constexpr (kPerWord == 2 && std::is_same_v<T, Element>) {
      const U32 low = values[0] ? load_halves(values[0] + d) : U32{};
      const U32 high = values[1] ? load_halves(values[1] + d) : U32{};
      return (F32)(low | high << 16);
    } else {
      F32 rows[kPerWord];
      UNROLL for (int i = 0; i < kPerWord; i++) rows[i] = channels_of(values[i], d, dim_);
      return Engine::words(rows);
    }
  }

  const long dim_, words_;
  Engine engine_;
  Line queries_t_[kColumns / kPanelColumns * kWideHeadDim / kPerWord];  // [panel, word]
  alignas(64) float keys_[kBlockKeys * kMaxHeadDim / kPerWord];         // [key, word]
  alignas(64) float values_t_[kMaxHeadDim * kBlockWords];               // [dim, word]
};

// In 16-bit integers. Each query and each key has a step of its own. Within a block, so have each
// channel of the values and each column of the weights.
template <class T>
class WordProducts {
 public:
  static constexpr long kColumns = 384;
  static constexpr int kKeyStep = kWordTileRows;

  explicit WordProducts(long dim) : dim_(dim), words_(round_up(dim, kWordLanes) / 2) {}

  // Columns come in order, in whole vectors.
  void load_query(long column, const float* query, float scale) {
    query_steps_[column] = scale * round_row(query, keys_ + column % kLanes * words_);
    if ((column + 1) % kLanes) return;
    transpose_queries(keys_, words_, {queries_t_, words_}, column + 1 - kLanes);
  }

  void load_block(const KvBlock<T>& block) {
    for (long key = 0; key < block.count; key++) {
      const T* row = block.keys[key];
      key_steps_[key] = row ? scale_of(row, dim_) * round_row(row, keys_ + key * words_) : 0;
    }
    for (long d = 0; d < dim_; d += kLanes) load_values(block, d);
  }

  void score(long column, long keys, Strip<Line> scores) {
    const Strip<const Line> queries{queries_t_ + column / kPanelColumns * words_, words_};
    multiply_words(
        {{keys_, words_, queries, scores, keys, words_, false}, key_steps_, query_steps_ + column});
  }

  // As FloatProducts::weigh. The steps follow the block's `highest` score, so that a block far
  // below the maximum keeps its precision.
  INLINE F32 weigh(float* scores, int lane, long keys, F32 highest, F32 maximum) {
    const F32 unit = highest - kWeightBits;
    F32 totals[2] = {};
    for (long word = 0; word < keys / 2; word++) {
      F32 weights[2];
      UNROLL for (int i = 0; i < 2; i++) {
        weights[i] = rough_exp2(load(scores + (2 * word + i) * kPanelColumns) - unit);
        totals[i] += weights[i];
      }
      store(scores + word * kPanelColumns, (F32)pair_words(weights[0], weights[1]));
    }
    const F32 step = exp2(unit - maximum);
    store(weight_steps_ + lane, step);
    return (totals[0] + totals[1]) * step;
  }

  void add_values(long keys, Strip<const Line> weights, Strip<Line> outputs, bool accumulate) {
    multiply_words({{values_t_, kBlockWords, weights, outputs, dim_, keys / 2, accumulate},
                    value_steps_,
                    weight_steps_});
  }

 private:
  static constexpr long kBlockWords = kBlockKeys / 2;
  // No weight is much above 2^14, and the sizes of a channel's values add up to less than 2^17.
  static constexpr float kWeightBits = 14, kLargestValueSum = 130'000;

  // Returns the step. Channels are paired out of order, alike in queries and keys.
  template <class From>
  INLINE float round_row(const From* row, float* to) const {
    const float step = word_step(row, dim_), steps = 1 / step;
    for (long d = 0; d < dim_; d += kWordLanes) {
      const F32 high = d + kLanes < dim_ ? load(row + d + kLanes) : F32{};
      store(to + d / 2, (F32)pair_words(load(row + d) * steps, high * steps));
    }
    return step;
  }

  void load_values(const KvBlock<T>& block, long d) {
    F32 values[kBlockKeys], sum{}, largest = splat(1e-30f);
    for (long key = 0; key < block.count; key += 2) {
      values[key] = channels_of(block.values[key], d, dim_);
      values[key + 1] = channels_of(block.values[key + 1], d, dim_);
      sum += abs(values[key]) + abs(values[key + 1]);
      largest = max(largest, max(abs(values[key]), abs(values[key + 1])));
    }
    const F32 step = max(largest * (1 / kLargestWord), sum * (1 / kLargestValueSum));
    const F32 steps = 1 / step;
    store(value_steps_ + d, step);
    transpose_values(block.count / 2, d, values_t_, kBlockWords, [&](long word) {
      return (F32)pair_words(values[2 * word] * steps, values[2 * word + 1] * steps);
    });
  }

  const long dim_, words_;
  Line queries_t_[kColumns / kPanelColumns * kWideHeadDim / 2];  // [panel, word]
  alignas(64) float keys_[kBlockKeys * kMaxHeadDim / 2];         // [key, word]
  alignas(64) float values_t_[kMaxHeadDim * kBlockWords];        // [dim, word]
  alignas(64) float query_steps_[kColumns], key_steps_[kBlockKeys];
  alignas(64) float weight_steps_[kStripColumns], value_steps_[kMaxHeadDim];
};

// The fastest products over keys and values of T that are as exact as the type `Exact`.
template <class T, class Exact = T>
using ProductsFor =
    std::conditional_t<(kHasBf16 && std::is_same_v<Exact, Bf16>) || (kHasTiles && kIsInt8<Exact>),
                       FloatProducts<T, Bf16Engine>,
                       std::conditional_t<kHasFastWords && !std::is_same_v<Exact, float>,
                                          WordProducts<T>, FloatProducts<T, FloatEngine>>>;

}  // namespace kvrelay::KVRELAY_BUILD
