// The ops around an encoder's layers: learned positions, pooling, and placing a tower's features.
#pragma once

#include "rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

inline void add_rows(const KernelContext& context, Rows out, Rows x, Vector table, Rows indices) {
  const long n = x.width, last = table.size / n - 1;
  for_rows(context, x.count, [&](long r) {
    const float index = indices[r][0];  // NaN takes the first row
    const long row = index >= last ? last : index > 0 ? static_cast<long>(index) : 0;
    const float* added = table.data + row * n;
    for (long i = 0; i < n; i += kLanes) {
      store(out[r] + i, load(x[r] + i, n - i) + load(added + i, n - i), n - i);
    }
  });
}

// A row of text never touches `features`, so a long prompt's pages of them stay unmapped.
inline void add_features(const KernelContext& context, Rows out, Rows x, Rows features, Rows mask,
                         bool replaces) {
  for_rows(context, x.count, [&](long r) {
    const bool in_picture = mask[r][0] > 0;
    std::copy_n(in_picture && replaces ? features[r] : x[r], x.width, out[r]);
    if (!in_picture || replaces) return;
    for (long i = 0; i < x.width; i++) out[r][i] += features[r][i];
  });
}

inline void mean_rows(const KernelContext& context, Rows out, Rows x) {
  const Batch& batch = context.batch;
  context.pool.run(out.count, 1, [&](Range sample) {
    const long sequence = batch.sequence_of(batch.sample_rows[sample.begin]);
    const Rows rows = x.part({batch.starts[sequence], batch.starts[sequence + 1]});
    float* __restrict mean = out[sample.begin];
    std::fill_n(mean, x.width, 0.f);
    for (long r = 0; r < rows.count; r++) {
      for (long i = 0; i < x.width; i++) mean[i] += rows[r][i];
    }
    for (long i = 0; i < x.width; i++) mean[i] /= rows.count;
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
