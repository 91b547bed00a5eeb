// The ops that treat each row alone, and cost little beside the matrix products.
#pragma once

#include <math.h>

#include "../kernels.h"
#include "formats.h"

namespace kvrelay::KVRELAY_BUILD {

// Calls body(row) for each row. Fewer than a tile's worth are not worth waking a thread for.
template <class Body>
void for_rows(const Step& step, long rows, const Body& body) {
  constexpr long kTile = 8;
  step.pool.run(ceil_div(rows, kTile), 8, [&](Range tiles) {
    for (long r = tiles.begin * kTile; r < std::min(rows, tiles.end * kTile); r++) body(r);
  });
}

// The table is packed as a linear's weight is, so that tied embeddings are held once.
inline void embed(const Step& step, Rows out, const Weight& table) {
  with_weights(table.format, [&]<class Weights>(Weights) {
    for_rows(step, out.count, [&](long r) {
      const long token = step.batch.tokens[step.first_row + r];
      const Line* panel = table.panel_of(token);
      const int lane = token % kLanes, column = token % kPanelColumns - lane;
      for (long i = 0; i < out.width; i++) out[r][i] = weights_at<Weights>(panel, column, i)[lane];
    });
  });
}

inline void rms_norm(const Step& step, Rows out, Rows x, const float* weight, float eps) {
  for_rows(step, x.count, [&](long r) {
    const long n = x.width;
    const float* __restrict in = x[r];
    float* __restrict to = out[r];
    F32 squares{};
    for (long i = 0; i < n; i += kLanes) squares += load(in + i, n - i) * load(in + i, n - i);
    const float scale = 1 / sqrtf(sum_of(squares) / n + eps);
    for (long i = 0; i < n; i++) to[i] = in[i] * scale * weight[i];
  });
}

inline void silu_mul(const Step& step, Rows out, Rows gate, Rows up) {
  for_rows(step, out.count, [&](long r) {
    const float *gates = gate[r], *ups = up[r];
    float* to = out[r];
    for (long i = 0, n = out.width; i < n; i += kLanes) {
      const F32 g = load(gates + i, n - i);
      const F32 decay = exp2(-max(splat(-100), g * kLog2e));
      store(to + i, g / (1 + decay) * load(ups + i, n - i), n - i);
    }
  });
}

inline void rope_angles(const Step& step, Rows out, const float* frequencies) {
  for_rows(step, out.count, [&](long r) {
    const long row = step.first_row + r, half = out.width / 2;
    const float position = step.batch.position(step.batch.sequence_of(row), row);
    for (long i = 0; i < half; i++) {
      sincosf(position * frequencies[i], &out[r][half + i], &out[r][i]);
    }
  });
}

inline void rope(const Step& step, Rows out, Rows x, Rows angles) {
  for_rows(step, x.count, [&](long r) {
    const long half = angles.width / 2;
    const float *cos = angles[r], *sin = cos + half;
    for (long head = 0; head < x.width; head += 2 * half) {
      const float* __restrict in = x[r] + head;
      float* __restrict to = out[r] + head;
      for (long i = 0; i < half; i++) to[i] = in[i] * cos[i] - in[half + i] * sin[i];
      for (long i = 0; i < half; i++) to[half + i] = in[half + i] * cos[i] + in[i] * sin[i];
    }
  });
}

inline void store_kv(const Step& step, Rows keys, Rows values, long layer) {
  const KvCache& kv = step.kv;
  with_kv_type(kv, [&]<class T>(T) {
    for_rows(step, keys.count, [&](long r) {
      const long row = step.first_row + r, sequence = step.batch.sequence_of(row);
      const long position = step.batch.position(sequence, row);
      for (long head = 0; head < kv.heads; head++) {
        T* key = kv.key<T>(step.batch.table(sequence), layer, head, position);
        for (long d = 0; d < kv.dim; d += kLanes) {
          store(key + d, load(keys[r] + head * kv.dim + d));
          store(key + kv.key_to_value() + d, load(values[r] + head * kv.dim + d));
        }
      }
    });
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
