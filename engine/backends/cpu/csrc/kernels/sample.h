// Draws a token from each row of logits, in a few passes and without sorting.
//
// The draw is the token with the highest logit / temperature + Gumbel noise. If that one lies
// outside the nucleus, so does every token with a lower logit, and the draw is repeated above it.
#pragma once

#include <math.h>

#include "../kernels.h"
#include "convert.h"

namespace kvrelay::KVRELAY_BUILD {

// Uniform in (0, 1), and finest near 0, where the noise is largest.
INLINE F32 uniforms(uint64_t key, I32 tokens) {
  auto mix = [](U32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  };
  const U32 bits = mix(mix((U32)tokens + static_cast<uint32_t>(key)) ^ uint32_t(key >> 32));
  return (to_float((I32)(bits >> 1)) + 0.5f) * 0x1.fffffep-32f;
}

class Draw {
 public:
  Draw(const float* logits, int count) : logits_(logits), count_(count) {
    F32 largest = splat(-kInfinity);
    I32 places{};
    for (int i = 0; i < count; i += kLanes) {
      places = at(i) > largest ? i + lane_numbers() : places;
      largest = max(at(i), largest);
    }
    maximum_ = max_of(largest);
    likeliest_ = count - 1;
    for (int i = 0; i < kLanes; i++) {
      if (largest[i] == maximum_) likeliest_ = std::min(likeliest_, places[i]);
    }
  }

  int token(float temperature, float top_p, uint64_t key) const {
    if (temperature == 0) return likeliest_;
    const float sharpness = kLog2e / temperature;
    int drawn = best_above(-kInfinity, sharpness, key);
    if (top_p >= 1) return drawn;
    const float nucleus = top_p * mass_above(-kInfinity, sharpness);
    while (logits_[drawn] < maximum_ && mass_above(logits_[drawn], sharpness) >= nucleus) {
      drawn = best_above(logits_[drawn], sharpness, key);
    }
    return drawn;
  }

 private:
  F32 at(int i) const { return load(logits_ + i, count_ - i, -kInfinity); }
  F32 odds_above(int i, float floor, float sharpness) const {
    return at(i) > floor ? exp2((at(i) - maximum_) * sharpness) : F32{};
  }

  float mass_above(float floor, float sharpness) const {
    F32 mass{};
    for (int i = 0; i < count_; i += kLanes) mass += odds_above(i, floor, sharpness);
    return sum_of(mass);
  }

  // Maximises odds / -log(1 - u). That is below odds / u, so few tokens need the logarithm.
  int best_above(float floor, float sharpness, uint64_t key) const {
    int best = likeliest_;
    float record = 1 / -log1pf(-uniforms(key, best + I32{})[0]);
    for (int i = 0; i < count_; i += kLanes) {
      const F32 odds = odds_above(i, floor, sharpness), u = uniforms(key, i + lane_numbers());
      if (!(max_of(odds - record * u) > 0)) continue;
      for (int lane = 0; lane < kLanes; lane++) {
        const float score = odds[lane] / -log1pf(-u[lane]);
        if (score > record) record = score, best = i + lane;
      }
    }
    return best;
  }

  const float* logits_;
  int count_, likeliest_;
  float maximum_;
};

inline void sample(const KernelContext& context, Rows logits) {
  const Batch& batch = context.batch;
  context.pool.run(logits.count, 1, [&](Range rows) {
    const long r = rows.begin;
    const Draw draw(logits[r], logits.width);
    batch.sampled[r] = draw.token(batch.temperatures[r], batch.top_ps[r], batch.noise_keys[r]);
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
