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

inline void route(const KernelContext& context, Rows out, Rows logits, bool normalize,
                  const float* scales) {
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
    for (long i = 0; scales && i < count; i++) weights[i] *= scales[static_cast<long>(numbers[i])];
  });
}

// Rules out every expert that is not in one of the best groups.
inline void keep_top_groups(float* scores, long experts, const SigmoidRouting& routing) {
  const long size = experts / routing.groups;
  float merits[kMaxSigmoidExperts / 2], ranked[kMaxSigmoidExperts / 2];
  for (long group = 0; group < routing.groups; group++) {
    const float* members = scores + group * size;
    float best[2];
    choose_best(members, size, best, 2);
    merits[group] = members[static_cast<long>(best[0])] + members[static_cast<long>(best[1])];
  }
  choose_best(merits, routing.groups, ranked, routing.groups);
  for (long rank = routing.top_groups; rank < routing.groups; rank++) {
    std::fill_n(scores + static_cast<long>(ranked[rank]) * size, size, -kInfinity);
  }
}

inline void sigmoid_route(const KernelContext& context, Rows out, Rows logits,
                          const SigmoidRouting& routing) {
  const long count = out.width / 2, experts = logits.width;
  for_rows(context, out.count, [&](long r) {
    auto sigmoid = [&](long e) { return 1 / (1 + expf(-logits[r][e])); };
    float scores[kMaxSigmoidExperts], *numbers = out[r], *weights = numbers + count;
    for (long e = 0; e < experts; e++)
      scores[e] = sigmoid(e) + (routing.bias ? routing.bias[e] : 0);
    if (routing.top_groups < routing.groups) keep_top_groups(scores, experts, routing);
    choose_best(scores, experts, numbers, count);
    float total = 1e-20f;
    for (long i = 0; i < count; i++) {
      weights[i] = sigmoid(numbers[i]);
      total += weights[i];
    }
    for (long i = 0; routing.normalize && i < count; i++) weights[i] /= total;
  });
}

// Activates the first half of `both` in place, by the second.
inline void activate_halves(Activation activation, float* both, long n) {
  if (activation == Activation::kSilu) return gated_row<silu>(both, both, both + n, n);
  if (activation == Activation::kGelu) return gated_row<gelu>(both, both, both + n, n);
  const F32 floor = splat(-7);
  for (long i = 0; i < n; i += kLanes) {
    const F32 gate = -max(floor, -load(both + i, n - i));
    const F32 up = -max(floor, -max(floor, load(both + n + i, n - i)));
    store(both + i, times_sigmoid(gate, 1.702f * gate) * (up + 1), n - i);
  }
}

class Mixture {
 public:
  Mixture(const KernelContext& context, Rows routes, const MixtureShape& shape,
          const ExpertOptions& options)
      : context_(context),
        options_(options),
        routes_(routes),
        experts_(shape.experts),
        chosen_(shape.chosen),
        pairs_(routes.count * chosen_),
        scratch_(shape, routes.count, context.scratch) {
    sort_pairs();
  }

  void run(Rows out, Rows x, Experts gate_up, Experts down) const {
    const Rows both =
        multiply(gate_up, options_.gate_up_bias, [&](long pair) { return x[pair / chosen_]; });
    const Rows results = multiply(down, options_.down_bias, [&](long pair) {
      float* gate = both[scratch_.places[pair]];
      if (options_.weighs_inputs) {  // which the product has carried through
        const float weight = routes_[pair / chosen_][chosen_ + pair % chosen_];
        for (long i = 0; i < both.width; i++) gate[i] *= weight;
      }
      activate_halves(options_.activation, gate, both.width / 2);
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
  Rows multiply(Experts experts, const float* biases, const Input& input_of) const {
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
        const float* bias = biases ? biases + expert * shape.outputs : nullptr;
        return Linear{out.part(rows), x.part(rows), experts[expert], bias, {}};
      });
    });
    return out;
  }

  void sum_row(float* to, Rows results, long row) const {
    const int32_t* places = scratch_.places + row * chosen_;
    const float* weights = routes_[row] + chosen_;
    for (long i = 0, n = results.width; i < n; i += kLanes) {
      F32 sum{};
      for (long k = 0; k < chosen_; k++) {
        sum += (options_.weighs_inputs ? 1 : weights[k]) * load(results[places[k]] + i, n - i);
      }
      store(to + i, sum, n - i);
    }
  }

  const KernelContext& context_;
  const ExpertOptions options_;
  const Rows routes_;
  const long experts_, chosen_, pairs_;
  const MixtureScratch scratch_;
  long blocks_ = 0;
};

inline void experts(const KernelContext& context, Rows out, Rows x, Rows routes, Experts gate_up,
                    Experts down, const ExpertOptions& options) {
  Mixture(context, routes, {gate_up, down, routes.width / 2}, options).run(out, x, gate_up, down);
}

}  // namespace kvrelay::KVRELAY_BUILD
