// One position's key or value in each type of cache. engine/kv/int8_rows.py describes int8 rows.
#pragma once

#include "../../kernels.h"
#include "../hadamard.h"
#include "../rowwise.h"

namespace kvrelay::KVRELAY_BUILD {

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;

// Calls body with a value of the type that `kv` holds.
template <class Body>
INLINE void with_kv_type(const KvCache& kv, const Body& body) {
  if (kv.type == KvType::kBfloat16) return body(Bf16{});
  if (kv.type == KvType::kFloat16) return body(F16{});
  if (kv.type == KvType::kInt8) return body(int8_t{});
  body(float{});
}

// What a row's elements are multiplied by.
template <class T>
INLINE float scale_of(const T* row, long dim) {
  if constexpr (kIsInt8<T>) return std::bit_cast<float>(uint32_t{read<uint16_t>(row + dim)} << 16);
  return 1;
}

// Turns a query or a key as the keys of an int8 cache are turned.
inline void rotate_head(const float* from, long dim, float* to) {
  const long block = dim & -dim;
  const float shrink = 1 / __builtin_sqrtf(block);
  for (long d = 0; d < dim; d += kLanes) store(to + d, rotate_lanes(load(from + d) * shrink));
  for (long distance = kLanes; distance < block; distance *= 2) {
    for (long d = 0; d < dim; d += kLanes) {
      if (d & distance) continue;
      const F32 a = load(to + d), b = load(to + d + distance);
      store(to + d, a + b);
      store(to + d + distance, a - b);
    }
  }
}

// A query or a key in the basis of the cache's keys. It may be put in `room`.
template <class T>
INLINE const float* as_keys_are(const float* head, long dim, float (&room)[kMaxHeadDim]) {
  if constexpr (!kIsInt8<T>) return head;
  rotate_head(head, dim, room);
  return room;
}

template <class T>
INLINE void store_row(T* row, const float* from, long dim) {
  for (long d = 0; d < dim; d += kLanes) store(row + d, load(from + d));
}

INLINE void store_row(int8_t* row, const float* from, long dim) {
  U32 largest{};  // as bits, among which NaN is the highest, so that it is not lost
  for (long d = 0; d < dim; d += kLanes) {
    const U32 size = (U32)abs(load(from + d));
    largest = size > largest ? size : largest;
  }
  const float most = reduce((F32)largest, [](F32 a, F32 b) { return (U32)a > (U32)b ? a : b; });
  const uint32_t exact = std::bit_cast<uint32_t>(std::max(most, 1e-30f) / 127);
  write(row + dim, static_cast<uint16_t>((exact + 0xffff) >> 16));
  const float scale = scale_of(row, dim);
  for (long d = 0; d < dim; d += kLanes) {
    store_low_bytes(row + d, (I32)(load(from + d) / scale + kRounder));
  }
}

inline void store_kv(const KernelContext& context, Rows keys, Rows values, long layer) {
  const KvCache& kv = context.kv;
  with_kv_type(kv, [&]<class T>(T) {
    for_rows(context, keys.count, [&](long r) {
      const long row = context.first_row + r, sequence = context.batch.sequence_of(row);
      const long position = context.batch.position(sequence, row);
      const LayerTable table = context.batch.layer_table(sequence, layer, kv);
      float room[kMaxHeadDim];
      for (long head = 0; head < kv.heads; head++) {
        T* key = kv.key<T>(table, head, position);
        store_row(key, as_keys_are<T>(keys[r] + head * kv.dim, kv.dim, room), kv.dim);
        store_row(key + kv.key_to_value(), values[r] + head * kv.dim, kv.dim);
      }
    });
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
