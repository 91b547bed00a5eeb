// Causal attention for many queries of one sequence, head by head.
//
// A task is a tile of columns, each one query of one of a KV head's query heads. Columns lie along
// the lanes, so the softmax needs no sums across lanes. Keys pass in blocks under a running
// maximum, so no score matrix is formed.
#pragma once

#include "../../kernels.h"
#include "../engines.h"

namespace kvrelay::KVRELAY_BUILD {

// Each block of keys is laid out once for a tile, which then costs a few percent of the arithmetic.
constexpr long kTileColumns = kHasTiles ? 384 : 192, kBlockKeys = (kHasTiles ? 4 : 3) * kRun;
// Weights are relative to a maximum that may lag by this many doublings, which saves most
// rescaling.
constexpr float kMaximumLag = 8;

// Consecutive queries of one sequence.
struct Queries {
  Rows in, out;
  LayerTable table;
  long first_position;
  float scale;
  long reach;  // the most positions that a query sees, its own included
};

template <class T, class Engine>
class QueryTile {
 public:
  QueryTile(const KvCache& kv, const Queries& queries, long head, Range columns)
      : kv_(kv),
        queries_(queries),
        head_(head),
        columns_(columns),
        group_(queries.in.width / kv.dim / kv.heads),
        dim_(kv.dim),
        words_(round_up(dim_, Engine::kDepth) / kPerWord) {}

  void run() {
    const long strips = ceil_div(columns_.size(), kStripColumns);
    load_queries(strips * kStripColumns);
    const Range keys{oldest_of(0), positions_[columns_.size() - 1] + 1};
    for (long first = keys.begin / kRun * kRun; first < keys.end; first += kBlockKeys) {
      load_block(first, keys);
      for (long strip = 0; strip < strips; strip++) {
        const long next = first + kBlockKeys, share = ceil_div(kBlockKeys, strips);
        prefetch_kv({next + strip * share, std::min(next + (strip + 1) * share, keys.end)});
        attend(strip * kStripColumns, first);
      }
    }
    store_outputs();
  }

 private:
  using Element = typename Engine::Element;
  static constexpr int kPerWord = Engine::kPerWord;
  static constexpr long kBlockWords = kBlockKeys / kPerWord;

  float* head_of(Rows rows, long column) const {
    column += columns_.begin;
    return rows[column / group_] + (head_ * group_ + column % group_) * dim_;
  }
  long oldest_of(long column) const {
    return std::max(0L, positions_[column] + 1 - queries_.reach);
  }
  Strip<Line> query_lines() { return {queries_t_, words_}; }
  Strip<Line> output_lines() { return {outputs_t_, dim_}; }

  // Stores dim_ values as a row of words_ words.
  template <class From>
  void narrow(const From* from, float scale, float* to) const {
    for (long d = 0; d < words_ * kPerWord; d += kLanes) {
      store(reinterpret_cast<Element*>(to) + d, from && d < dim_ ? load(from + d) * scale : F32{});
    }
  }

  // One key as a row of words_ words, or zeros if it is null.
  void copy_key(const T* key, float* to) const {
    if (!std::is_same_v<T, Element> || !key || dim_ % Engine::kDepth) return narrow(key, 1, to);
    for (long word = 0; word < words_; word += kLanes) {
      store(to + word, read<F32>(key + word * kPerWord));
    }
  }

  // A word for each of kLanes channels, from kPerWord positions. Those that are null count as zero.
  INLINE static F32 value_words(const T* const (&values)[kPerWord], long d) {
    if constexpr (kPerWord == 2) {
      const U32 low = values[0] ? load_halves(values[0] + d) : U32{};
      const U32 high = values[1] ? load_halves(values[1] + d) : U32{};
      return (F32)(low | high << 16);
    } else {
      return values[0] ? load(values[0] + d) : F32{};
    }
  }

  void prefetch_kv(Range positions) const {
    for (long position = positions.begin; position < positions.end;) {
      const T* key = kv_.key<T>(queries_.table, head_, position);
      const long count = std::min(positions.end - position, kRun - position % kRun);
      for (long i = 0; i < count * dim_; i += sizeof(Line) / sizeof(T)) {
        prefetch_to_l2(key + i);
        prefetch_to_l2(key + kv_.key_to_value() + i);
      }
      position += count;
    }
  }

  // Columns past the end repeat the last one.
  void load_queries(long padded_columns) {
    for (long column = 0; column < padded_columns; column += kLanes) {
      for (long i = 0; i < kLanes; i++) {
        const long source = std::min(column + i, columns_.size() - 1);
        narrow(head_of(queries_.in, source), queries_.scale * kLog2e, keys_ + i * words_);
        positions_[column + i] = queries_.first_position + (columns_.begin + source) / group_;
      }
      for (long word = 0; word < words_; word += kLanes) {
        F32 square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(keys_ + i * words_ + word);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; i++)
            store(query_lines().at(word + i, column), square[i]);
      }
      // Finite, since a window can hide a column's whole first block, and inf - inf is NaN.
      store(maxima_ + column, splat(-1e30f));
      store(totals_ + column, F32{});
    }
  }

  // Fills keys_ and values_t_, in whole runs, with zeros at positions that are not `wanted`.
  void load_block(long first, Range wanted) {
    for (long run = 0; run < std::min(kBlockKeys, wanted.end - first); run += kRun) {
      const T* keys = kv_.key<T>(queries_.table, head_, first + run);
      const T* values = keys + kv_.key_to_value();
      auto valid = [&](long i) { return wanted.contains(first + run + i); };
      for (long i = 0; i < kRun; i++) {
        copy_key(valid(i) ? keys + i * dim_ : nullptr, keys_ + (run + i) * words_);
      }
      for (long key = 0; key < kRun; key += kLanes * kPerWord) {
        for (long d = 0; d < dim_; d += kLanes) {
          F32 square[kLanes];
          UNROLL for (int i = 0; i < kLanes; i++) {
            const T* rows[kPerWord];
            UNROLL for (int j = 0; j < kPerWord; j++) {
              const long index = key + i * kPerWord + j;
              rows[j] = valid(index) ? values + index * dim_ : nullptr;
            }
            square[i] = value_words(rows, d);
          }
          transpose(square);
          float* to = values_t_ + d * kBlockWords + (run + key) / kPerWord;
          UNROLL for (int i = 0; i < kLanes; i++) store(to + i * kBlockWords, square[i]);
        }
      }
    }
  }

  // Adds the loaded block, which starts at position `first`, to the strip that starts at `column`.
  void attend(long column, long first) {
    const long visible = std::min(kBlockKeys, positions_[column + kStripColumns - 1] + 1 - first);
    if (visible <= 0 || first + kBlockKeys <= oldest_of(column)) return;
    const bool begun = first > oldest_of(column);
    const long keys = round_up(visible, Engine::kDepth);
    engine_.run({keys_,
                 words_,
                 {query_lines().line(0, column), words_},
                 {scores_, kBlockKeys},
                 keys,
                 words_,
                 false});
    for (int lane = 0; lane < kStripColumns; lane += kLanes) {
      soften(Strip<Line>{scores_, kBlockKeys}.at(0, lane), column + lane, first, keys, begun);
    }
    engine_.run({values_t_,
                 kBlockWords,
                 {scores_, kBlockKeys},
                 {output_lines().line(0, column), dim_},
                 dim_,
                 keys / kPerWord,
                 begun});
  }

  // Of `count` lines, in four chains that do not wait for each other.
  INLINE static F32 highest_of(const float* scores, long count) {
    F32 highest[4];
    UNROLL for (F32& each : highest) each = load(scores);
    for (long key = 0; key + 3 < count; key += 4) {
      UNROLL for (int i = 0; i < 4; i++) {
        highest[i] = max(highest[i], load(scores + (key + i) * kPanelColumns));
      }
    }
    for (long key = count / 4 * 4; key < count; key++) {
      highest[0] = max(highest[0], load(scores + key * kPanelColumns));
    }
    return max(max(highest[0], highest[1]), max(highest[2], highest[3]));
  }

  // Turns one vector of columns' scores into weights, in place, and rescales what came before.
  void soften(float* scores, long column, long first, long keys, bool begun) {
    auto score = [&](long key) { return scores + key * kPanelColumns; };
    const I32 last = read<I32>(positions_ + column) - static_cast<int>(first);
    for (int key = std::max(0, last[0] + 1); key < keys; key++) {
      store(score(key), key > last ? splat(-kInfinity) : load(score(key)));
    }
    for (int key = 0; key < std::min(keys, oldest_of(column + kLanes - 1) - first); key++) {
      const auto hidden = last - key >= static_cast<int>(queries_.reach);
      store(score(key), hidden ? splat(-kInfinity) : load(score(key)));
    }
    const F32 before = load(maxima_ + column);
    const F32 highest = highest_of(scores, keys);
    const F32 maximum = highest > before + kMaximumLag ? highest : before;
    const F32 shrink = exp2(before - maximum);
    F32 totals[kPerWord] = {load(totals_ + column) * shrink};
    for (long word = 0; word < keys / kPerWord; word++) {
      F32 weights[kPerWord];
      UNROLL for (int i = 0; i < kPerWord; i++) {
        const F32 exponent = load(score(word * kPerWord + i)) - maximum;
        totals[i] += weights[i] = kPerWord == 2 ? rough_exp2(exponent) : exp2(exponent);
      }
      store(score(word), Engine::words(weights));
    }
    store(maxima_ + column, maximum);
    store(totals_ + column, kPerWord == 2 ? totals[0] + totals[kPerWord - 1] : totals[0]);
    if (!begun || max_of(maximum - before) == 0) return;
    float* output = output_lines().at(0, column);
    for (long d = 0, dim = dim_; d < dim; d++, output += kPanelColumns) {
      store(output, load(output) * shrink);
    }
  }

  void store_outputs() {
    for (long column = 0; column < columns_.size(); column += kLanes) {
      const F32 share = 1 / load(totals_ + column);
      const long count = std::min<long>(kLanes, columns_.size() - column);
      float* to[kLanes];
      for (long i = 0; i < count; i++) to[i] = head_of(queries_.out, column + i);
      for (long d = 0; d < dim_; d += kLanes) {
        F32 square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) {
          square[i] = load(output_lines().at(d + i, column)) * share;
        }
        transpose(square);
        for (long i = 0; i < count; i++) store(to[i] + d, square[i]);
      }
    }
  }

  const KvCache& kv_;
  const Queries& queries_;
  const long head_;
  const Range columns_;
  const long group_, dim_, words_;
  Engine engine_;

  // Up to 1 MB of stack, of which a head of 64 touches a quarter.
  Line queries_t_[kTileColumns / kPanelColumns * kMaxHeadDim];  // [panel, word]
  Line outputs_t_[kTileColumns / kPanelColumns * kMaxHeadDim];  // [panel, dim]
  Line scores_[2 * kBlockKeys];                                 // [panel, key]
  alignas(64) float keys_[kBlockKeys * kMaxHeadDim];            // [key, word]
  alignas(64) float values_t_[kMaxHeadDim * kBlockWords];       // [dim, word]
  alignas(64) float maxima_[kTileColumns], totals_[kTileColumns];
  alignas(64) int32_t positions_[kTileColumns];
};

// All threads finish one KV head before the next, so that it stays in cache. The longest tiles go
// first, so that the threads end together.
template <class T>
void prefill_attention(const KernelContext& context, const Queries& queries) {
  using Engine = std::conditional_t<kHasBf16 && std::is_same_v<T, Bf16>, Bf16Engine, FloatEngine>;
  const long columns = queries.in.count * (queries.in.width / context.kv.dim / context.kv.heads);
  const long tiles = ceil_div(columns, kTileColumns);
  context.pool.run(context.heads.size() * tiles, 1, [&](Range task) {
    const long head = context.heads.begin + task.begin / tiles;
    const long begin = (tiles - 1 - task.begin % tiles) * kTileColumns;
    const Range tile{begin, std::min(columns, begin + kTileColumns)};
    QueryTile<T, Engine>(context.kv, queries, head, tile).run();
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
