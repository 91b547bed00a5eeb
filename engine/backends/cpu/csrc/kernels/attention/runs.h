// Decode attention's inner loops: a few queries against one run of a KV head.
//
// A query's arithmetic is the same whichever queries share its tile.
#pragma once

#include "kv_rows.h"
#include "softmax.h"
#include "words.h"

namespace kvrelay::KVRELAY_BUILD {

// One query's state over one split, in attention_scratch_bytes' layout.
struct Partial {
  float* output;  // [dim], not yet divided by the sum of the totals
  long dim;
  float* query() const { return output + dim; }       // [dim], in the form that `score` takes
  float* totals() const { return output + 2 * dim; }  // [lane], of the weights
  float& maximum() const { return totals()[kPanelColumns]; }
  float& scale() const { return totals()[kPanelColumns + 1]; }  // of a score, to doublings
  Partial operator+(long queries) const {
    return {output + queries * 2 * (dim + kPanelColumns), dim};
  }
};

// kRun aligned positions of one KV head.
template <class T>
struct KvRun {
  const T *keys, *values;
  long dim, width;
  Range seen;  // the positions that count. The others may hold anything.
};

// Fetches a later run's keys or values while this run's are read. Each tile of queries fetches its
// share, since memory would otherwise idle through all tiles but the first.
template <class T>
class RunPrefetcher {
 public:
  RunPrefetcher(const T* later, const KvRun<T>& run, long tiles)
      : start_(reinterpret_cast<const char*>(later)),
        pace_(ceil_div(kOne * run.width, run.dim * tiles)) {}

  // For each time that a tile has read so many elements.
  template <int elements>
  INLINE void advance() {
    constexpr int kBytes = elements * sizeof(T);
    constexpr int kSpacing = std::min<int>(kBytes, kIsInt8<T> ? 32 : sizeof(Line));
    UNROLL for (int i = 0; i < kBytes; i += kSpacing) {
      prefetch_to_l2(start_ + (fetched_ >> kFractionBits));
      fetched_ += kSpacing * pace_;
    }
  }

 private:
  static constexpr long kFractionBits = 8, kOne = 1 << kFractionBits;
  const char* start_;
  long pace_, fetched_ = 0;  // in fixed point: bytes fetched for each byte read, and so far
};

constexpr int kQueryTile = 6;  // queries that share a loaded key
// The keys, or the vectors of channels, that the registers hold sums for beside so many queries.
constexpr int tile_width(int queries) { return 4 * queries <= kRegisters * 5 / 8 ? 4 : 2; }

using RunScores = float[kRun];

INLINE void fill_unseen(RunScores& all, Range seen, float value) {
  if (seen.size() == kRun) [[likely]] {
    return;
  }
  std::fill(all, all + seen.begin, value);
  std::fill(all + seen.end, all + kRun, value);
}

[[gnu::noinline]] inline void raise_maximum(Partial partial, float maximum) {
  const F32 shrink = exp2(splat(partial.maximum() - maximum));
  for (long d = 0; d < partial.dim; d += kLanes) {
    store(partial.output + d, load(partial.output + d) * shrink);
  }
  store(partial.totals(), load(partial.totals()) * shrink);
  partial.maximum() = maximum;
}

// Turns scores into weights, in place.
INLINE void soften_run(RunScores& scores, Range seen, Partial partial) {
  fill_unseen(scores, seen, -kInfinity);
  F32 largest = load(scores);
  UNROLL for (int i = kLanes; i < kRun; i += kLanes) largest = max(largest, load(scores + i));
  if (const float highest = max_of(largest); highest > partial.maximum() + kMaximumLag) {
    raise_maximum(partial, highest);
  }
  const F32 maximum = splat(partial.maximum());
  F32 totals = load(partial.totals());
  UNROLL for (int i = 0; i < kRun; i += kLanes) {
    const F32 weights = exp2(load(scores + i) - maximum);
    store(scores + i, weights);
    totals += weights;
  }
  store(partial.totals(), totals);
}

// The arithmetic over a cache of floats of any width, in float32.
template <class T>
struct RunArithmetic {
  using Sum = F32;
  static constexpr int kPerLane = 1;  // products that one operation adds to each lane

  static void load_query(const float* query, float scale, Partial partial) {
    std::copy_n(query, partial.dim, partial.query());
    partial.scale() = scale;
  }
  INLINE static F32 keys(const T* from) { return load(from); }
  INLINE static F32 values(const T* from, long /*width*/) { return load(from); }
  INLINE static F32 add(F32 sum, F32 a, F32 b) { return multiply_add(sum, a, b); }
  INLINE static F32 floats(F32 sum) { return sum; }
};

// The same over an int8 cache. Each lane of an operand holds two 16-bit integers.
template <>
struct RunArithmetic<int8_t> {
  using Sum = I32;
  static constexpr int kPerLane = 2;

  // Padded with zeros to whole vectors, since `keys` reads that far past a key.
  static void load_query(const float* query, float scale, Partial partial) {
    const long dim = partial.dim;
    float rotated[kMaxHeadDim];
    rotate_head(query, dim, rotated);
    const float step = word_step(rotated, dim), steps = 1 / step;
    for (long d = 0; d < dim; d += kWordLanes) {
      const F32 second = d + kLanes < dim ? load(rotated + d + kLanes) : F32{};
      write(partial.query() + d / 2, join_words(load(rotated + d) * steps, second * steps));
    }
    partial.scale() = scale * step;
  }
  INLINE static F32 keys(const int8_t* from) { return (F32)load_words(from); }
  INLINE static F32 values(const int8_t* from, long width) {
    return (F32)load_word_pairs(from, from + width);
  }
  INLINE static I32 add(I32 sum, F32 a, F32 b) { return add_word_products(sum, (I16)a, (I16)b); }
  INLINE static F32 floats(I32 sum) { return to_float(sum); }
};

// Multiplies weights by their values' scales, and rounds them in place to 16-bit integers. Returns
// their step.
INLINE float round_weights(RunScores& weights, const RunScores& scales) {
  F32 scaled[kRun / kLanes], largest = splat(1e-30f);
  UNROLL for (int i = 0; i < kRun / kLanes; i++) {
    scaled[i] = load(weights + i * kLanes) * load(scales + i * kLanes);
    largest = max(largest, scaled[i]);
  }
  const float most = max_of(largest), steps = kLargestWord / most;
  UNROLL for (int i = 0; i < kRun / kLanes; i += 2) {
    write(weights + i * kLanes / 2, join_words(scaled[i] * steps, scaled[i + 1] * steps));
  }
  return most * (1 / kLargestWord);
}

// Adds one run to the partials of any number of queries.
template <class T>
class RunAttention {
 public:
  // `later` is the run to prefetch.
  RunAttention(const KvRun<T>& run, const KvRun<T>& later, long queries)
      : run_(run),
        queries_(queries),
        later_keys_(later.keys, run, ceil_div(queries, kQueryTile)),
        later_values_(later.values, run, ceil_div(queries, kQueryTile)) {}

  void add_to(Partial partials) {
    for_row_tiles<kQueryTile>(queries_, [&](long first, auto queries) {
      score<queries>(partials + first);
      weigh(partials + first, queries);
      constexpr int kVectors = tile_width(queries);
      long d = 0;
      for (; d + kVectors * kLanes <= run_.dim; d += kVectors * kLanes) {
        add_values<queries, kVectors>(partials + first, d);
      }
      for (; d < run_.dim; d += kLanes) add_values<queries, 1>(partials + first, d);
    });
  }

 private:
  using Arithmetic = RunArithmetic<T>;
  static constexpr int kPerLane = Arithmetic::kPerLane;

  // The scales of four int8 rows.
  INLINE Quad scales_of(const T* rows) const {
    uint16_t __attribute__((vector_size(sizeof(Quad)))) halves{};
    UNROLL for (int k = 0; k < 4; k++) {
      halves[2 * k + 1] = read<uint16_t>(rows + k * run_.width + run_.dim);
    }
    return (Quad)halves;
  }

  template <int queries>
  [[gnu::noinline]] void score(Partial partials) {
    constexpr int kKeys = tile_width(queries);
    const KvRun<T> run = run_;
    RunPrefetcher<T> later = later_keys_;
    for (long key = run.seen.begin & -4; key < run.seen.end; key += 4) {
      F32 lanes[queries][4];
      for (int first = 0; first < 4; first += kKeys) {
        const T* keys = run.keys + (key + first) * run.width;
        typename Arithmetic::Sum sums[queries][kKeys] = {};
        for (long word = 0; word * kPerLane < run.dim; word += kLanes) {
          later.template advance<kKeys * kLanes * kPerLane>();
          F32 parts[kKeys];
          UNROLL for (int k = 0; k < kKeys; k++) {
            parts[k] = Arithmetic::keys(keys + k * run.width + word * kPerLane);
          }
          UNROLL for (int q = 0; q < queries; q++) {
            const F32 query = load((partials + q).query() + word);
            UNROLL for (int k = 0; k < kKeys; k++) {
              sums[q][k] = Arithmetic::add(sums[q][k], query, parts[k]);
            }
          }
        }
        UNROLL for (int q = 0; q < queries; q++) {
          UNROLL for (int k = 0; k < kKeys; k++) lanes[q][first + k] =
              Arithmetic::floats(sums[q][k]);
        }
      }
      Quad key_scales = 1 - Quad{};
      if constexpr (kIsInt8<T>) {
        key_scales = scales_of(run.keys + key * run.width);
        write(value_scales_ + key, scales_of(run.values + key * run.width));
      }
      UNROLL for (int q = 0; q < queries; q++) {
        write(scores_[q] + key, sums_of(lanes[q]) * (key_scales * (partials + q).scale()));
      }
    }
    later_keys_ = later;
  }

  [[gnu::noinline]] void weigh(Partial partials, int queries) {
    for (int q = 0; q < queries; q++) soften_run(scores_[q], run_.seen, partials + q);
    if constexpr (kIsInt8<T>) {
      fill_unseen(value_scales_, run_.seen, 0);
      for (int q = 0; q < queries; q++) steps_[q] = round_weights(scores_[q], value_scales_);
    }
  }

  template <int queries, int vectors>
  [[gnu::noinline]] void add_values(Partial partials, long d) {
    const KvRun<T> run = run_;
    RunPrefetcher<T> later = later_values_;
    typename Arithmetic::Sum sums[queries][vectors] = {};
    for (long word = run.seen.begin / kPerLane; word * kPerLane < run.seen.end; word++) {
      later.template advance<vectors * kLanes * kPerLane>();
      const T* values = run.values + word * kPerLane * run.width + d;
      F32 parts[vectors];
      UNROLL for (int v = 0; v < vectors; v++) {
        parts[v] = Arithmetic::values(values + v * kLanes, run.width);
      }
      UNROLL for (int q = 0; q < queries; q++) {
        const F32 weight = (F32)splat_word(scores_[q] + word);
        UNROLL for (int v = 0; v < vectors; v++) {
          sums[q][v] = Arithmetic::add(sums[q][v], weight, parts[v]);
        }
      }
    }
    UNROLL for (int q = 0; q < queries; q++) {
      const F32 step = splat(kIsInt8<T> ? steps_[q] : 1);
      UNROLL for (int v = 0; v < vectors; v++) {
        float* to = (partials + q).output + d + v * kLanes;
        store(to, multiply_add(load(to), Arithmetic::floats(sums[q][v]), step));
      }
    }
    later_values_ = later;
  }

  const KvRun<T> run_;
  const long queries_;
  RunPrefetcher<T> later_keys_, later_values_;
  alignas(64) RunScores scores_[kQueryTile];  // and then the weights
  alignas(64) RunScores value_scales_;
  float steps_[kQueryTile];  // of the rounded weights
};

}  // namespace kvrelay::KVRELAY_BUILD
