// Attention for sequences that have one query each. This is bound by reading the KV.
//
// A task is one split of one sequence's KV head, for all its query heads, so each key is read once.
// The splits are merged afterwards. They depend on the length alone, so a result never depends on
// the batch or on the threads.
#pragma once

#include "../../kernels.h"
#include "../multiply.h"
#include "../rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kHeadTile = kRegisters == 16 ? 3 : 4;  // query heads that share a loaded key

// One query head's result over one split, in attention_scratch_bytes' layout.
struct Partial {
  float* output;  // [dim], not yet divided by total
  long dim;
  float& maximum() const { return output[dim]; }
  float& total() const { return output[dim + 1]; }
  Partial operator+(long heads) const { return {output + heads * (dim + kPanelColumns), dim}; }
};

// Up to kRun positions of one KV head.
template <class T>
struct KvRun {
  const T *keys, *values;
  long count, dim;
  long ahead;  // from this run's elements to the next run's, for prefetching
};

// Reads up to three keys past `count`. They are inside the unit, and their scores are not used.
template <int heads, class T>
INLINE void score_run(const KvRun<T>& run, const float* queries, float (*scores)[kRun]) {
  const long dim = run.dim;
  for (long key = 0; key < run.count; key += 4) {
    const T* keys = run.keys + key * dim;
    F32 sums[heads][4] = {};
    for (long d = 0; d < dim; d += kLanes) {
      UNROLL for (size_t i = 0; i < 4 * kLanes; i += sizeof(Line) / sizeof(T)) {
        prefetch(keys + run.ahead + 4 * d + i);
      }
      F32 query[heads];
      UNROLL for (int h = 0; h < heads; h++) query[h] = load(queries + h * dim + d);
      UNROLL for (int k = 0; k < 4; k++) {
        const F32 part = load(keys + k * dim + d);
        UNROLL for (int h = 0; h < heads; h++) sums[h][k] += query[h] * part;
      }
    }
    UNROLL for (int h = 0; h < heads; h++) write(scores[h] + key, sums_of(sums[h]));
  }
}

// Turns scores into weights in place. Returns the factor for what has been summed before.
INLINE float soften_run(float* scores, long count, float scale, Partial partial) {
  F32 scaled[kRun / kLanes], largest = splat(partial.maximum()), total{};
  UNROLL for (int i = 0; i < kRun; i += kLanes) {
    const auto valid = lane_numbers() < static_cast<int>(count - i);
    scaled[i / kLanes] = valid ? load(scores + i) * scale : splat(-kInfinity);
    largest = max(largest, scaled[i / kLanes]);
  }
  const float maximum = max_of(largest), shrink = exp2(splat(partial.maximum() - maximum))[0];
  UNROLL for (int i = 0; i < kRun; i += kLanes) {
    const F32 weights = exp2(scaled[i / kLanes] - maximum);
    store(scores + i, weights);
    total += weights;
  }
  partial.maximum() = maximum;
  partial.total() = partial.total() * shrink + sum_of(total);
  return shrink;
}

template <int heads, int vectors, class T>
INLINE void add_values(const KvRun<T>& run, long d, const float (*weights)[kRun],
                       const float* shrinks, Partial partials) {
  F32 sums[heads][vectors];
  UNROLL for (int h = 0; h < heads; h++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      sums[h][v] = load((partials + h).output + d + v * kLanes) * shrinks[h];
    }
  }
  for (long key = 0; key < run.count; key++) {
    const T* values = run.values + key * run.dim + d;
    UNROLL for (size_t i = 0; i < vectors * kLanes; i += sizeof(Line) / sizeof(T)) {
      prefetch(run.values + run.ahead + d * kRun + key * vectors * kLanes + i);
    }
    F32 weight[heads];
    UNROLL for (int h = 0; h < heads; h++) weight[h] = splat(weights[h][key]);
    UNROLL for (int v = 0; v < vectors; v++) {
      const F32 part = load(values + v * kLanes);
      UNROLL for (int h = 0; h < heads; h++) {
        sums[h][v] = multiply_add(sums[h][v], weight[h], part);
      }
    }
  }
  UNROLL for (int h = 0; h < heads; h++) {
    UNROLL for (int v = 0; v < vectors; v++) {
      store((partials + h).output + d + v * kLanes, sums[h][v]);
    }
  }
}

template <int heads, class T>
void attend_run(const KvRun<T> run, const float* queries, float scale, Partial partials) {
  alignas(64) float scores[heads][kRun] = {};
  float shrinks[heads];
  score_run<heads>(run, queries, scores);
  UNROLL for (int h = 0; h < heads; h++) {
    shrinks[h] = soften_run(scores[h], run.count, scale, partials + h);
  }
  long d = 0;
  for (; d + 4 * kLanes <= run.dim; d += 4 * kLanes) {
    add_values<heads, 4>(run, d, scores, shrinks, partials);
  }
  for (; d < run.dim; d += kLanes) add_values<heads, 1>(run, d, scores, shrinks, partials);
}

template <class T>
class DecodeAttention {
 public:
  // `sequences` are consecutive, and row i of `out` and `queries` is the query of the i-th.
  // Each sees the last `reach` positions.
  DecodeAttention(const KernelContext& context, Range sequences, Rows out, Rows queries, long layer,
                  float scale, long reach)
      : context_(context),
        kv_(context.kv),
        sequences_(sequences),
        out_(out),
        queries_(queries),
        layer_(layer),
        reach_(reach),
        scale_(scale * kLog2e),
        group_(queries.width / kv_.dim / kv_.heads) {
    for (long r = 0; r < sequences.size(); r++) splits_ = std::max(splits_, splits_of(r));
  }

  void run() const {
    const long heads = context_.heads.size();
    context_.pool.run(sequences_.size() * heads * splits_, 4, [&](Range tasks) {
      for (long task = tasks.begin; task < tasks.end; task++) {
        const long row = task / splits_ / heads, split = task % splits_;
        if (split < splits_of(row))
          attend(row, context_.heads.begin + task / splits_ % heads, split);
      }
    });
    for_rows(context_, sequences_.size(), [&](long row) {
      for (long head = context_.heads.begin; head < context_.heads.end; head++) {
        for (long member = 0; member < group_; member++) merge(row, head, member);
      }
    });
  }

 private:
  long length_of(long row) const { return context_.batch.firsts[sequences_.begin + row] + 1; }
  long oldest_of(long row) const { return std::max(0L, length_of(row) - reach_); }
  // The positions that are cut into splits, from the start of the oldest one's run.
  Range covered(long row) const { return {oldest_of(row) / kRun * kRun, length_of(row)}; }
  long span_of(long row) const {
    return std::max(4L * kRun, round_up(ceil_div(covered(row).size(), kMaxSplits), kRun));
  }
  long splits_of(long row) const { return ceil_div(covered(row).size(), span_of(row)); }
  Partial partials_of(long row, long head, long split) const {
    const Partial first{static_cast<float*>(context_.scratch), kv_.dim};
    return first + ((row * kv_.heads + head) * splits_ + split) * group_;
  }

  void attend(long row, long head, long split) const {
    const long start = covered(row).begin + split * span_of(row);
    const long begin = std::max(start, oldest_of(row));
    const long end = std::min(length_of(row), start + span_of(row));
    const Partial partials = partials_of(row, head, split);
    for (long member = 0; member < group_; member++) {
      std::fill_n((partials + member).output, kv_.dim + 2, 0.0f);
      (partials + member).maximum() = -kInfinity;
    }
    const LayerTable table = context_.batch.layer_table(sequences_.begin + row, layer_, kv_);
    const float* queries = queries_[row] + head * group_ * kv_.dim;
    const T* keys = kv_.key<T>(table, head, begin);
    for (long position = start; position < end; position += kRun) {
      const bool last = position + kRun >= length_of(row);
      const T* next = last ? keys : kv_.key<T>(table, head, position + kRun);
      const long count = std::min(end, position + kRun) - std::max(begin, position);
      const KvRun<T> run{keys, keys + kv_.key_to_value(), count, kv_.dim, next - keys};
      for_row_tiles<kHeadTile>(group_, [&](long member, auto heads) {
        attend_run<heads>(run, queries + member * kv_.dim, scale_, partials + member);
      });
      keys = next;
    }
  }

  void merge(long row, long head, long member) const {
    const long splits = splits_of(row);
    auto partial = [&](long split) { return partials_of(row, head, split) + member; };
    float maximum = -kInfinity, total = 0, weights[kMaxSplits];
    for (long s = 0; s < splits; s++) maximum = std::max(maximum, partial(s).maximum());
    for (long s = 0; s < splits; s++) {
      weights[s] = exp2(splat(partial(s).maximum() - maximum))[0];
      total += weights[s] * partial(s).total();
    }
    float* to = out_[row] + (head * group_ + member) * kv_.dim;
    for (long d = 0; d < kv_.dim; d += kLanes) {
      F32 sum{};
      for (long s = 0; s < splits; s++) sum += weights[s] * load(partial(s).output + d);
      store(to + d, sum / total);
    }
  }

  const KernelContext& context_;
  const KvCache& kv_;
  const Range sequences_;
  const Rows out_, queries_;
  const long layer_, reach_;
  const float scale_;
  const long group_;
  long splits_ = 0;  // of the longest sequence
};

}  // namespace kvrelay::KVRELAY_BUILD
