// Looks up tokens in a table that is packed as a linear's weight is, so that tied embeddings are
// held once.
#pragma once

#include "../rowwise.h"
#include "wide/dots.h"
#include "wide/rotation.h"

namespace kvrelay::KVRELAY_BUILD {

// Undoes the rounding, the rotation and the scaling of one row of rotated int8.
inline void read_rotated_row(const Weight& table, long token, float* to) {
  const Line* line = table.panel_of(token);
  const int column = token % kPanelColumns;
  for (long start = 0; start < table.inputs; start += kWideGroup) {
    const long size = rotated_size(table, start);
    const float scale = line++->words[column];
    F32 group[kWideVectors];
    for (long i = 0; i < size; i++) {
      const auto* bytes = reinterpret_cast<const uint8_t*>(line[i / 4].words + column);
      group[i / kLanes][i % kLanes] = bytes[i % 4] - kByteBias;
    }
    line += size / 4;
    const float factor = scale * rotate_group(group, size);
    for (long i = start; i < std::min(start + size, table.inputs); i += kLanes) {
      const F32 values = group[(i - start) / kLanes] * factor * load(table.input_scales() + i);
      store(to + i, values, table.inputs - i);
    }
  }
}

inline void read_row(const Weight& table, long token, float* to) {
  if (table.rotated()) return read_rotated_row(table, token, to);
  with_weights(table.format, [&]<class Weights>(Weights) {
    const Line* panel = table.panel_of(token);
    const int lane = token % kLanes, column = token % kPanelColumns - lane;
    for (long i = 0; i < table.inputs; i++) to[i] = weights_at<Weights>(panel, column, i)[lane];
  });
}

inline void embed(const KernelContext& context, Rows out, const Weight& table) {
  for_rows(context, out.count,
           [&](long r) { read_row(table, context.batch.tokens[context.first_row + r], out[r]); });
}

}  // namespace kvrelay::KVRELAY_BUILD
