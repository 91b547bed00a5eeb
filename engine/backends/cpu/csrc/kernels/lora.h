// y += x * A^T * B^T, where each row takes A and B from its own adapter.
//
// A task is one term by a block of rows. It gathers the rows that have the term's adapter, and
// takes them through both factors, so the op has one barrier and needs no scratch. The arithmetic
// is float32, and a row's result does not depend on the rows beside it.
#pragma once

#include "../kernels.h"
#include "multiply.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr int kPanelVectors = kPanelColumns / kLanes;
constexpr int kLoraTileRows = std::min(8, kRegisters / 2 / kPanelVectors);
constexpr long kLoraBlockRows = 32;
constexpr long kLoraPrefetchBytes = 2048;

// out[r] += in[r] * factor^T, for each of `rows` rows. `factor` is [panel, input, 16 outputs].
template <int rows, class T>
void add_factor_product(float* const* out, const float* const* in, const T* factor, long inputs,
                        long outputs) {
  for (long column = 0; column < outputs; column += kPanelColumns) {
    F32 sums[rows][kPanelVectors] = {};
    for (long i = 0; i < inputs; i++, factor += kPanelColumns) {
      prefetch(reinterpret_cast<const char*>(factor) + kLoraPrefetchBytes);
      UNROLL for (int v = 0; v < kPanelVectors; v++) {
        const F32 weights = load(factor + v * kLanes);
        UNROLL for (int r = 0; r < rows; r++) {
          sums[r][v] = multiply_add(sums[r][v], splat(in[r][i]), weights);
        }
      }
    }
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const long first = column + v * kLanes, left = outputs - first;
      UNROLL for (int r = 0; r < rows; r++) {
        store(out[r] + first, load(out[r] + first, left) + sums[r][v], left);
      }
    }
  }
}

// Adds a term to those of `block` that have its adapter. `adapters` has a number for each row.
template <class T>
void add_term(const LoraTerm& term, Rows y, Rows x, const int32_t* adapters, Range block) {
  float* to[kLoraBlockRows];
  const float* from[kLoraBlockRows];
  long count = 0;
  for (long r = block.begin; r < block.end; r++) {
    if (adapters[r] != term.adapter) continue;
    to[count] = y[r] + term.column;
    from[count++] = x[r];
  }
  const T *a = static_cast<const T*>(term.a), *b = static_cast<const T*>(term.b);
  for_row_tiles<kLoraTileRows>(count, [&](long first, auto rows) {
    float memory[rows][kMaxLoraRank];
    float* hidden[rows];
    for (int r = 0; r < rows; r++) {
      hidden[r] = memory[r];
      std::fill_n(hidden[r], term.rank, 0.f);
    }
    add_factor_product<rows>(hidden, from + first, a, term.inputs, term.rank);
    add_factor_product<rows>(to + first, hidden, b, term.rank, term.outputs);
  });
}

inline void add_lora(const KernelContext& context, Rows y, Rows x, Lora lora) {
  const int32_t* adapters = context.batch.adapters + context.first_row;
  if (std::count(adapters, adapters + x.count, kBaseModel) == x.count) return;
  const long blocks = ceil_div(x.count, kLoraBlockRows);
  context.pool.run(lora.size() * blocks, 4, [&](Range tasks) {
    for (long task = tasks.begin; task < tasks.end; task++) {
      const LoraTerm& term = lora[task / blocks];
      const long first = task % blocks * kLoraBlockRows;
      const auto add = term.format == Format::kBfloat16  ? add_term<Bf16>
                       : term.format == Format::kFloat16 ? add_term<F16>
                                                         : add_term<float>;
      add(term, y, x, adapters, {first, std::min(first + kLoraBlockRows, x.count)});
    }
  });
}

}  // namespace kvrelay::KVRELAY_BUILD
