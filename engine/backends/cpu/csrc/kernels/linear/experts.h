// A mixture of experts: the choice of each row's experts, and their feed-forward layers.
//
// A pair is a row and one of its experts. Pairs are sorted by expert, so that each expert's weights
// are read once, and every expert's tiles go into one job. A step of one row then has two barriers,
// as a dense layer has. Each pair keeps its own result, and a row sums them in the order of its
// routes, so no sum depends on the threads.
#pragma once

#include "linear.h"

namespace kvrelay::KVRELAY_BUILD {

// An insertion sort, in `numbers`. Whatever the comparisons say, as with NaN, they stay distinct
// and in range.
inline void choose_best(const float* logits, long experts, float* numbers, long count) {
  for (long expert = 0; expert < experts; expert++) {
    long rank = std::min(expert, count);
    for (; rank > 0 && logits[expert] > logits[static_cast<long>(numbers[rank - 1])]; rank--) {
      if (rank < count) numbers[rank] = numbers[rank - 1];
    }
    if (rank < count) numbers[rank] = expert;
  }
}

inline void route(const KernelContext& context, Rows out, Rows logits, bool normalize) {
  const long count = out.width / 2;
  for_rows(context, out.count, [&](long r) {
    float *numbers = out[r], *weights = numbers + count;
    choose_best(logits[r], logits.width, numbers, count);
    auto odds = [&](long e) { return expf(logits[r][e] - logits[r][static_cast<long>(*numbers)]); };
    float total = 0;
    for (long i = 0; i < count; i++) weights[i] = odds(numbers[i]);
    for (long i = 0; i < (normalize ? count : logits.width); i++) {
      total += normalize ? weights[i] : odds(i);
    }
    for (long i = 0; i < count; i++) weights[i] /= total;
  });
}

class Mixture {
 public:
  Mixture(const KernelContext& context, Rows routes, const MixtureShape& shape)
      : context_(context),
        routes_(routes),
        experts_(shape.experts),
        chosen_(shape.chosen),
        pairs_(routes.count * chosen_),
        scratch_(shape, routes.count, context.scratch) {
    sort_pairs();
  }

  void run(Rows out, Rows x, Experts gate_up, Experts down) const {
    const Rows both = multiply(gate_up, [&](long pair) { return x[pair / chosen_]; });
    const Rows results = multiply(down, [&](long pair) {
      float* gate = both[scratch_.places[pair]];
      gated_row<silu>(gate, gate, gate + both.width / 2, both.width / 2);
      return gate;
    });
    for_rows(context_, out.count, [&](long r) { sum_row(out[r], results, r); });
  }

 private:
  // A number that names no expert counts as the first.
  long expert_of(long pair) const {
    const float number = routes_[pair / chosen_][pair % chosen_];
    return number >= 0 && number < experts_ ? number : 0;
  }

  // A counting sort.
  void sort_pairs() {
    int32_t *places = scratch_.places, *next = scratch_.counts;
    std::fill_n(next, experts_, 0);
    for (long pair = 0; pair < pairs_; pair++) {
      places[pair] = expert_of(pair);
      next[places[pair]]++;
    }
    for (long expert = 0, first = 0; expert < experts_; expert++) {
      const long count = std::exchange(next[expert], first);
      for (long row = 0; row < count; row += block_height(count)) {
        const Range rows{first + row, first + std::min(count, row + block_height(count))};
        scratch_.blocks[blocks_++] = {expert, rows};
      }
      first += count;
    }
    for (long pair = 0; pair < pairs_; pair++) places[pair] = next[places[pair]]++;
  }

  // Multiplies input_of(pair) by the pair's expert. The result's rows are in sorted order, and
  // replace those of the call before.
  template <class Input>
  Rows multiply(Experts experts, const Input& input_of) const {
    const Weight& shape = experts[0];
    const Rows out{scratch_.outputs, pairs_, shape.outputs, padded_width(shape.outputs)};
    const long mean_rows = ceil_div(pairs_, blocks_);
    with_method(shape, mean_rows, [&]<class Method>(Method) {
      const Rows x{scratch_.inputs, pairs_, shape.inputs, Method::stride(shape.inputs)};
      for_rows(context_, pairs_, [&](long pair) {
        Method::prepare(experts[expert_of(pair)], input_of(pair), x[scratch_.places[pair]]);
      });
      run_blocks<Method>(context_, blocks_, mean_rows, [&](long index) {
        const auto [expert, rows] = scratch_.blocks[index];
        return Linear{out.part(rows), x.part(rows), experts[expert], nullptr, {}};
      });
    });
    return out;
  }

  void sum_row(float* to, Rows results, long row) const {
    const int32_t* places = scratch_.places + row * chosen_;
    const float* weights = routes_[row] + chosen_;
    for (long i = 0, n = results.width; i < n; i += kLanes) {
      F32 sum{};
      for (long k = 0; k < chosen_; k++) sum += weights[k] * load(results[places[k]] + i, n - i);
      store(to + i, sum, n - i);
    }
  }

  const KernelContext& context_;
  const Rows routes_;
  const long experts_, chosen_, pairs_;
  const MixtureScratch scratch_;
  long blocks_ = 0;
};

inline void experts(const KernelContext& context, Rows out, Rows x, Rows routes, Experts gate_up,
                    Experts down) {
  Mixture(context, routes, {gate_up, down, routes.width / 2}).run(out, x, gate_up, down);
}

}  // namespace kvrelay::KVRELAY_BUILD
