// The ops that treat each row alone, and cost little beside the matrix products.
#pragma once

#include <math.h>

#include "../kernels.h"
#include "formats.h"

namespace kvrelay::KVRELAY_BUILD {

// Calls body(row) for each row. Fewer than a tile's worth are not worth waking a thread for.
template <class Body>
void for_rows(const KernelContext& context, long rows, const Body& body) {
  constexpr long kTile = 8;
  context.pool.run(ceil_div(rows, kTile), 8, [&](Range tiles) {
    for (long r = tiles.begin * kTile; r < std::min(rows, tiles.end * kTile); r++) body(r);
  });
}

inline void rms_norm(const KernelContext& context, Rows out, Rows x, Vector weight, float eps) {
  for_rows(context, x.count, [&](long r) {
    for (long run = 0, n = weight.size; run < x.width; run += n) {
      const float* __restrict in = x[r] + run;
      float* __restrict to = out[r] + run;
      F32 squares{};
      for (long i = 0; i < n; i += kLanes) squares += load(in + i, n - i) * load(in + i, n - i);
      const float scale = 1 / sqrtf(sum_of(squares) / n + eps);
      for (long i = 0; i < n; i++) to[i] = in[i] * scale * weight.data[i];
    }
  });
}

inline void layer_norm(const KernelContext& context, Rows out, Rows x, Vector weight,
                       OptionalVector bias, float eps) {
  for_rows(context, x.count, [&](long r) {
    for (long run = 0, n = weight.size; run < x.width; run += n) {
      const float* in = x[r] + run;
      float* to = out[r] + run;
      F32 sums{}, squares{};
      for (long i = 0; i < n; i += kLanes) sums += load(in + i, n - i);
      const float mean = sum_of(sums) / n;
      auto centred = [&](long i) { return load(in + i, n - i, mean) - mean; };
      for (long i = 0; i < n; i += kLanes) squares += centred(i) * centred(i);
      const float scale = 1 / sqrtf(sum_of(squares) / n + eps);
      for (long i = 0; i < n; i += kLanes) {
        const F32 shift = bias.data ? load(bias.data + i, n - i) : F32{};
        store(to + i, centred(i) * scale * load(weight.data + i, n - i) + shift, n - i);
      }
    }
  });
}

inline void scale_add(const KernelContext& context, Rows out, Rows x, float factor,
                      OptionalRows residual) {
  for_rows(context, x.count, [&](long r) {
    const float *in = x[r], *added = residual[r];
    float* to = out[r];
    for (long i = 0, n = x.width; i < n; i += kLanes) {
      F32 sum = load(in + i, n - i) * factor;
      if (added) sum += load(added + i, n - i);
      store(to + i, sum, n - i);
    }
  });
}

inline void scale_by(const KernelContext& context, Rows out, Rows x, Vector weight) {
  for_rows(context, x.count, [&](long r) {
    const float* __restrict in = x[r];
    float* __restrict to = out[r];
    if (weight.size == 1) {
      for (long i = 0; i < x.width; i++) to[i] = in[i] * weight.data[0];
    } else {
      for (long i = 0; i < x.width; i++) to[i] = in[i] * weight.data[i % weight.size];
    }
  });
}

inline void scale_by_position(const KernelContext& context, Rows out, Rows x, float growth,
                              float period, float shift) {
  for_rows(context, x.count, [&](long r) {
    const long row = context.first_row + r;
    const long position = context.batch.position(context.batch.sequence_of(row), row);
    const long periods = (position + static_cast<long>(shift)) / std::max<long>(1, period);
    const float factor = 1 + growth * log1pf(periods);
    for (long i = 0; i < x.width; i++) out[r][i] = x[r][i] * factor;
  });
}

inline void clamp(const KernelContext& context, Rows out, Rows x, Vector low, Vector high) {
  const float lowest = low.data[0], highest = high.data[0];
  for_rows(context, x.count, [&](long r) {
    const float* __restrict in = x[r];
    float* __restrict to = out[r];
    for (long i = 0; i < x.width; i++) to[i] = std::min(std::max(in[i], lowest), highest);
  });
}

INLINE F32 times_sigmoid(F32 x, F32 of) { return x / (1 + exp2(-max(splat(-100), of * kLog2e))); }
inline F32 silu(F32 x) { return times_sigmoid(x, x); }
// The tanh form, since (1 + tanh(u)) / 2 = sigmoid(2u). The first factor is 2 * sqrt(2 / pi).
inline F32 gelu(F32 x) { return times_sigmoid(x, 1.59576912f * x * (1 + 0.044715f * x * x)); }

// tanh(u) = 2 * sigmoid(2u) - 1.
inline void soft_cap(const KernelContext& context, Rows out, Rows x, float cap) {
  for_rows(context, x.count, [&](long r) {
    for (long i = 0, n = x.width; i < n; i += kLanes) {
      const F32 capped = times_sigmoid(splat(2 * cap), load(x[r] + i, n - i) * (2 / cap)) - cap;
      store(out[r] + i, capped, n - i);
    }
  });
}

// The exact form, within 1e-6: max(x, 0) - |x| * P(Z > |x|). The polynomial is a minimax fit to the
// logarithm of that tail, and falls for ever.
INLINE F32 erf_gelu(F32 x) {
  const F32 a = abs(x);
  const F32 higher = -0.052160006f + a * (0.0072043012f + a * -0.00048890745f);
  return max(F32{}, x) - a * exp2(-1 + a * (-1.1510048f + a * (-0.4595829f + a * higher)));
}
inline F32 tanh(F32 x) { return times_sigmoid(splat(2), 2 * x) - 1; }

template <F32 activate(F32)>
void activation(const KernelContext& context, Rows out, Rows x) {
  for_rows(context, out.count, [&](long r) {
    for (long i = 0, n = x.width; i < n; i += kLanes) {
      store(out[r] + i, activate(load(x[r] + i, n - i)), n - i);
    }
  });
}

template <F32 activate(F32)>
void gated_row(float* to, const float* gate, const float* up, long n) {
  for (long i = 0; i < n; i += kLanes) {
    store(to + i, activate(load(gate + i, n - i)) * load(up + i, n - i), n - i);
  }
}

template <F32 activate(F32)>
void gated(const KernelContext& context, Rows out, Rows gate, Rows up) {
  for_rows(context, out.count,
           [&](long r) { gated_row<activate>(out[r], gate[r], up[r], out.width); });
}

// The ops that need nothing but their arguments. An entry here is all that the graph needs of one.
inline constexpr RowwiseKernel kRowwiseKernels[] = {
    rowwise_kernel<rms_norm>("rms_norm", "x", "weight", "eps"),
    rowwise_kernel<scale_add>("scale_add", "x", "factor", "residual"),
    rowwise_kernel<scale_by>("scale_by", "x", "weight"),
    rowwise_kernel<scale_by_position>("scale_by_position", "x", "growth", "period", "shift"),
    rowwise_kernel<clamp>("clamp", "x", "low", "high"),
    rowwise_kernel<soft_cap>("soft_cap", "x", "cap"),
    rowwise_kernel<gated<silu>>("silu_mul", "gate", "up"),
    rowwise_kernel<gated<gelu>>("gelu_mul", "gate", "up"),
    rowwise_kernel<layer_norm>("layer_norm", "x", "weight", "bias", "eps"),
    rowwise_kernel<activation<erf_gelu>>("gelu", "x"),
    rowwise_kernel<activation<gelu>>("tanh_gelu", "x"),
    rowwise_kernel<activation<tanh>>("tanh", "x"),
    rowwise_kernel<gated<erf_gelu>>("erf_gelu_mul", "gate", "up"),
};

inline F32 sigmoid(F32 x) { return times_sigmoid(splat(1), x); }

// `gate` is as wide as `x`, or has one column for all of it.
inline void sigmoid_mul(const KernelContext& context, Rows out, Rows gate, Rows x) {
  if (gate.width == x.width) return gated<sigmoid>(context, out, gate, x);
  for_rows(context, x.count, [&](long r) {
    const F32 factor = sigmoid(splat(gate[r][0]));
    for (long i = 0, n = x.width; i < n; i += kLanes) {
      store(out[r] + i, load(x[r] + i, n - i) * factor, n - i);
    }
  });
}

inline void gather_columns(const KernelContext& context, Rows out, Rows x,
                           std::span<const long> order) {
  const long run = out.width / order.size();
  for_rows(context, x.count, [&](long r) {
    float* to = out[r];
    for (const long index : order) {
      to = index == kZeroColumns ? std::fill_n(to, run, 0.f)
                                 : std::copy_n(x[r] + index * run, run, to);
    }
  });
}

inline void rope_angles(const KernelContext& context, Rows out, const float* frequencies,
                        float magnitude) {
  for_rows(context, out.count, [&](long r) {
    const long row = context.first_row + r, half = out.width / 2;
    const Batch& batch = context.batch;
    const long sequence = batch.sequence_of(row);
    const float position = batch.position(sequence, row) + batch.rope_shifts[sequence];
    for (long i = 0; i < half; i++) {
      sincosf(position * frequencies[i], &out[r][half + i], &out[r][i]);
    }
    for (long i = 0; i < out.width; i++) out[r][i] *= magnitude;
  });
}

// Angle i turns channel i * spacing together with the one `apart` after it.
template <int spacing>
INLINE void turn(float* __restrict to, const float* __restrict in, const float* cos, long half,
                 long apart) {
  const float* sin = cos + half;
  for (long i = 0; i < half; i++) {
    const float a = in[i * spacing], b = in[i * spacing + apart];
    to[i * spacing] = a * cos[i] - b * sin[i];
    to[i * spacing + apart] = b * cos[i] + a * sin[i];
  }
}

inline void rope(const KernelContext& context, Rows out, Rows x, Rows angles, bool interleaved,
                 long dim) {
  for_rows(context, x.count, [&](long r) {
    const long half = angles.width / 2;
    for (long head = 0; head < x.width; head += dim) {
      const float* in = x[r] + head;
      float* to = out[r] + head;
      interleaved ? turn<2>(to, in, angles[r], half, 1) : turn<1>(to, in, angles[r], half, half);
      std::copy(in + angles.width, in + dim, to + angles.width);
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
