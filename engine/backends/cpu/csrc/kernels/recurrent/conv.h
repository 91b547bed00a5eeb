// The short causal convolution before a recurrence. Its state is the last taps - 1 rows of input.
#pragma once

#include "../../recurrence.h"
#include "../multiply.h"
#include "../rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr long kConvChannels = 512;  // in a task

// `weight` is [tap, channel], and a state is [taps - 1, channel]. Both have the oldest tap first.
template <int taps>
void convolve(Rows out, Rows x, const float* weight, const float* bias, Range channels,
              const float* before, float* after) {
  const long width = x.width;
  auto input = [&](long row) { return row >= 0 ? x[row] : before + (taps - 1 + row) * width; };
  for (long row = 0; row < x.count; row++) {
    const float* inputs[taps];
    UNROLL for (int tap = 0; tap < taps; tap++) inputs[tap] = input(row - (taps - 1) + tap);
    const float* ahead = x[std::min(row + 2, x.count - 1)];
    for (long c = channels.begin; c < channels.end; c += kLanes) {
      prefetch(ahead + c);
      F32 sum = bias ? load(bias + c) : F32{};
      UNROLL for (int tap = 0; tap < taps; tap++) {
        sum += load(weight + tap * width + c) * load(inputs[tap] + c);
      }
      store(out[row] + c, silu(sum));
    }
  }
  // Oldest first, since `after` may be `before`, whose rows then move towards its start.
  for (int kept = 0; kept < taps - 1; kept++) {
    std::copy_n(input(x.count - (taps - 1) + kept) + channels.begin, channels.size(),
                after + kept * width + channels.begin);
  }
}

inline void causal_conv(const KernelContext& context, Rows out, Rows x, Vector weight,
                        const float* bias, long state) {
  const Range rows{context.first_row, context.first_row + x.count};
  const Range sequences = context.batch.sequences_in(rows);
  const long blocks = ceil_div(x.width, kConvChannels);
  context.pool.run(sequences.size() * blocks, blocks, [&](Range tasks) {
    for (long task = tasks.begin; task < tasks.end; task++) {
      const long first = task % blocks * kConvChannels;
      const Range channels{first, std::min(first + kConvChannels, x.width)};
      auto convolve_run = [&](Range run, const float* before, float* after) {
        const Range own{run.begin - rows.begin, run.end - rows.begin};
        with_constant<kMaxTaps>(weight.size / x.width, [&](auto taps) {
          convolve<taps>(out.part(own), x.part(own), weight.data, bias, channels, before, after);
        });
      };
      context.batch.for_state_runs(sequences.begin + task / blocks, rows, state, convolve_run);
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
