// What kernels work on. These are plain views: none owns its memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace kvrelay {

constexpr int kPanelColumns = 16;  // outputs in a panel of weights
constexpr int kStripColumns = 32;  // outputs are padded to this, two panels
constexpr int kGroup = 32;         // inputs are padded to this, and quantised in such groups
constexpr int kRun = 32;           // KV is contiguous over this many aligned positions
constexpr int kMaxHeadDim = 512;
constexpr int kMaxSigmoidExperts = 1024;  // whose scores a row keeps on the stack
constexpr int kMaxSplits = 16;            // most pieces that decode attention cuts a sequence into
constexpr int kMaxDecodeRows = 8;         // most rows of one sequence that decode attention takes

constexpr long ceil_div(long n, long unit) { return (n + unit - 1) / unit; }
constexpr long round_up(long n, long unit) { return ceil_div(n, unit) * unit; }

struct Range {
  long begin, end;
  long size() const { return end - begin; }
  bool contains(long i) const { return begin <= i && i < end; }
};

enum class Format {
  kFloat32,
  kBfloat16,
  kFloat16,
  kInt8,
  kInt4,
  kRotatedInt8,
  kRotatedInt4,
  // GGUF's types, which blocks.py describes: those with blocks of 64 inputs, and then of 256.
  kQ8_0,
  kQ5_0,
  kQ4_0,
  kIq4Nl,
  kMxfp4,
  kIq4Xs,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
};

constexpr int kWideGroup = 256;  // inputs that share a scale in a wide product
// Of rotated weights, which rotated.py describes.
constexpr int kRotatedBlock = 64;  // inputs are padded to this
constexpr int kOctetNorm = 208;    // the most that any octet of integers has
constexpr int kLowestTwiceZero = 8;

constexpr long kZeroColumns = -1;  // in the order of gather_columns, a run of zeros

enum class Gate { kNone, kSilu, kGelu };
enum class Gelu { kNone, kErf, kTanh };

// One cache line: a 32-bit word for each column of a panel.
struct alignas(64) Line {
  float words[kPanelColumns];
};

// The inputs that a format stores together. Those of a matrix are padded to it.
constexpr int inputs_per_group(Format format) {
  return format >= Format::kIq4Xs ? 256 : format >= Format::kQ8_0 ? 64 : kGroup;
}

// The lines that one group of inputs takes in a panel. packing.py describes them.
constexpr int lines_per_group(Format format) {
  switch (format) {
    case Format::kFloat32:
      return kGroup;
    case Format::kInt8:
      return 1 + kGroup / 4;
    case Format::kInt4:
      return 1 + kGroup / 8;
    // A line of scales, any lines of multipliers, and a line for each bit of 32 codes.
    case Format::kQ8_0:
      return 1 + 2 * 8;
    case Format::kQ5_0:
      return 1 + 2 * 5;
    case Format::kQ4_0:
    case Format::kIq4Nl:
    case Format::kMxfp4:
      return 1 + 2 * 4;
    case Format::kIq4Xs:
      return 1 + 2 + 8 * 4;
    case Format::kQ3K:  // whose codes take 4 bits
    case Format::kQ4K:
      return 1 + 4 + 8 * 4;
    case Format::kQ5K:
      return 1 + 4 + 8 * 5;
    case Format::kQ6K:
      return 1 + 4 + 8 * 6;
    default:
      return kGroup / 2;
  }
}

// The same for a block of rotated weights.
constexpr int lines_per_block(Format format) {
  return format == Format::kRotatedInt4 ? 1 + kRotatedBlock / 8 : kRotatedBlock / 4;
}

// A packed [outputs, inputs] matrix.
struct Weight {
  const Line* lines;
  Format format;
  long outputs, inputs;
  long crossover;  // the fewest rows that take the method for many rows

  bool rotated() const { return format == Format::kRotatedInt8 || format == Format::kRotatedInt4; }
  long panel_lines() const {
    if (!rotated()) return ceil_div(inputs, inputs_per_group(format)) * lines_per_group(format);
    return ceil_div(inputs, kWideGroup) + ceil_div(inputs, kRotatedBlock) * lines_per_block(format);
  }
  // From a strip's first panel to its second.
  long half_lines() const { return ceil_div(outputs, kStripColumns) * panel_lines(); }
  const Line* panel_of(long column) const {
    return lines + column / kStripColumns * panel_lines() +
           column / kPanelColumns % 2 * half_lines();
  }
  // What the inputs of rotated weights are multiplied by. They follow the panels.
  const float* input_scales() const { return lines[2 * half_lines()].words; }
  size_t bytes() const {
    const long scales = rotated() ? round_up(inputs, kRotatedBlock) : 0;
    return 2 * half_lines() * sizeof(Line) + scales * sizeof(float);
  }
};

// One matrix for each expert, all of one shape and format.
using Experts = std::span<const Weight>;

enum class Activation { kSilu, kGelu, kClampedSwiglu };

// What some families' experts do otherwise. A bias has every expert's, or is null.
struct ExpertOptions {
  Activation activation;
  const float *gate_up_bias, *down_bias;
  bool weighs_inputs;
};

// How experts are chosen by the sigmoids of their logits. `bias` may be null.
struct SigmoidRouting {
  bool normalize;
  const float* bias;
  long groups, top_groups;
};

// The positions that a query sees: the last `size`, or if `chunked`, those of its own chunk.
struct Reach {
  long size;
  bool chunked;
  long fixed_end = 0;  // if set, it sees up to this position and not to its own
  long end(long position) const { return fixed_end ? fixed_end : position + 1; }
  long oldest(long position) const {
    return chunked ? position / size * size : std::max(0L, position + 1 - size);
  }
};

constexpr int kBaseModel = 0;  // the adapter number of a row that has no adapter
constexpr int kMaxLoraRank = 512;

// What one adapter adds to some columns of a linear's result. lora.py describes the factors.
struct LoraTerm {
  const void *a, *b;
  Format format;  // of floats
  long adapter, column, rank, inputs, outputs;
};
using Lora = std::span<const LoraTerm>;

struct Vector {
  const float* data;
  long size;
};

// Float32 activations, [count, width].
struct Rows {
  float* data;
  long count, width, stride;
  float* operator[](long row) const { return data + row * stride; }
  Rows part(Range rows) const { return {(*this)[rows.begin], rows.size(), width, stride}; }
};

// An odd number of lines, so that a tile's rows fall into different cache sets.
constexpr long padded_width(long width) {
  return (ceil_div(width, kPanelColumns) | 1) * kPanelColumns;
}

// Where one layer of one sequence lies: a column of its block table, and a layer of those units.
struct LayerTable {
  const int32_t* units;
  long stride, layer;
};

enum class KvType { kFloat32, kBfloat16, kFloat16, kInt8 };
constexpr int kKvScaleBytes = 2;  // after the codes of an int8 row

struct KvShape {
  long heads, dim;
};

// [unit, layer, head, 2, position, dim]. A unit is a page of the paged cache, or a whole slot of
// the static one, so one kernel serves both.
struct KvCache {
  void* data;
  KvType type;
  long units, layers, heads, unit_positions, dim;
  long layer_size = heads * 2 * unit_positions * width();  // the elements of a cache layer

  // The same memory, for a layer with a shape of its own. cache_layout.py describes that.
  KvCache as(KvShape shape) const {
    return {data, type, units, layers, shape.heads, unit_positions, shape.dim, layer_size};
  }

  template <class T>
  T* key(const LayerTable& table, long head, long position) const {
    const long unit = table.units[position / unit_positions * table.stride];
    return static_cast<T*>(data) + (unit * layers + table.layer) * layer_size +
           (head * 2 * unit_positions + position % unit_positions) * width();
  }
  // The elements of one position's key or value.
  long width() const { return type == KvType::kInt8 ? dim + kKvScaleBytes : dim; }
  long key_to_value() const { return unit_positions * width(); }
};

// What attention within each sequence of a batch takes beside its operands.
struct SelfAttention {
  float scale;
  long window;
  bool causal;
  Vector bias;        // [distance, head], or empty
  Rows key_counts{};  // for all of the batch's rows, or empty

  // How many of a sequence's first rows are keys. NaN means one.
  long keys_of(Range rows) const {
    if (!key_counts.data) return rows.size();
    const float count = key_counts[rows.begin][0];
    return count >= rows.size() ? rows.size() : count > 1 ? static_cast<long>(count) : 1;
  }
};
constexpr long kMaxBiasDistances = 1025;

// The states of recurrent layers, [slot, float], and a batch's slots. Slot 0 is never written.
struct States {
  float* data;
  long slots, floats;
  const int32_t *sources, *targets;  // for each sequence, and for each row

  float* operator[](long slot) const { return data + slot * floats; }
};

// The rows of one step. batch.py describes the arrays.
struct Batch {
  long sequences, table_width, table_columns, samples;
  const int32_t *tokens, *adapters, *starts, *firsts, *rope_shifts, *tables, *sample_rows;
  const float *temperatures, *top_ps;
  const uint64_t* noise_keys;
  int32_t* sampled;
  States states{};

  long rows() const { return starts[sequences]; }
  long sequence_of(long row) const {
    return std::upper_bound(starts, starts + sequences, row) - starts - 1;
  }
  Range sequences_in(Range rows) const {
    return {sequence_of(rows.begin), sequence_of(rows.end - 1) + 1};
  }
  long position(long sequence, long row) const { return firsts[sequence] + row - starts[sequence]; }
  const int32_t* table(long sequence) const { return tables + sequence * table_width; }
  // A unit may hold only some of the layers. cache_layout.py describes that.
  LayerTable layer_table(long sequence, long layer, const KvCache& kv) const {
    return {table(sequence) + layer / kv.layers, table_columns, layer % kv.layers};
  }
  // Calls body(run, before, after) for each run of the sequence's share of `rows`, in order. The
  // body takes the state from `before` through the run to `after`, which may be the same memory.
  template <class Body>
  void for_state_runs(long sequence, Range rows, long offset, const Body& body) const {
    const long first = starts[sequence], stop = starts[sequence + 1];
    auto slot_after = [&](long row) {
      return states.targets[row] ? states.targets[row] : states.targets[stop - 1];
    };
    const long end = std::min(stop, rows.end);
    long begin = std::max(first, rows.begin);
    long before = begin == first ? states.sources[sequence] : slot_after(begin - 1);
    for (long row = begin; row < end; row++) {
      if (!states.targets[row] && row + 1 < end) continue;
      const long after = slot_after(row);
      body(Range{begin, row + 1}, states[before] + offset, states[after] + offset);
      begin = row + 1;
      before = after;
    }
  }
};

}  // namespace kvrelay
