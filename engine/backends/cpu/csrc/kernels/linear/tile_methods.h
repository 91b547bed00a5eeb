// The methods of a linear on AMX's tiles.
//
// Tiles multiply far faster than a core can fetch from beyond its L2. So a task is large, keeps a
// chunk of its inputs in L2 for all of its strips, and fetches what comes next as it multiplies.
#pragma once

#include "../engines.h"
#include "task.h"
#include "wide/product.h"

namespace kvrelay::KVRELAY_BUILD {

constexpr long kPassRows = 2 * kTileHeight;  // that the tiles take at once
constexpr long kMostTaskRows = 384, kMostTaskStrips = 16;
// A task's rows stay in L2 whole up to this many words each. Longer ones are taken in chunks.
constexpr long kWholeRowWords = 1024, kChunkWords = 512;

// Pairs of bfloat16, padded with zeros to whole groups.
struct Bf16Inputs {
  static long words(long inputs) { return round_up(inputs, kGroup) / 2; }
  static long stride(long inputs) { return padded_width(words(inputs)); }
  static void prepare(const Weight& weight, const float* x, float* to) {
    for (long i = 0; i < 2 * words(weight.inputs); i += kLanes) {
      store(reinterpret_cast<Bf16*>(to) + i, load(x + i, weight.inputs - i));
    }
  }
};

// Fetches into L2 a few lines at each step of the tiles, so that neither waits for the other.
struct Prefetcher {
  const char* at = nullptr;
  long lines = 0, apart = 0, advance = 0;  // for each step. The last two are in bytes.

  INLINE void step() {
    for (long i = 0; i < lines; i++) prefetch_to_l2(at + i * apart);
    at += advance;
  }
};

// Up to kPassRows rows times a strip, over some of the rows' words. The first words set `sums`, and
// later ones add to them. `weights` starts at the first of `words`.
struct Pass {
  Rows x;
  Strip<const Line> weights;
  Range words;
  Strip<Line> sums;
  Prefetcher next_weights, next_rows;
  long next_panel;  // bytes from the first panel of the next weights to the second

  INLINE void prefetch() {
    for (long i = 0; i < next_weights.lines; i++) {
      prefetch_to_l2(next_weights.at + i * sizeof(Line));
      prefetch_to_l2(next_weights.at + i * sizeof(Line) + next_panel);
    }
    next_weights.at += next_weights.advance;
    next_rows.step();
  }
};

// A Dot runs passes. `line_of` is where the weights of a word of inputs are in a packed panel, and
// `place_of` is where the word is in a row. `weights_of` gives a chunk of them as the tiles take
// it.
struct Bf16Dot : Bf16Inputs {
  static constexpr bool kWidens = false;
  struct Room {};
  static long line_of(long word) { return word; }
  static long place_of(long word) { return word; }
  static Strip<const Line> weights_of(Strip<const Line> packed, long, Room&) { return packed; }

  [[gnu::noinline]] static void run(Tiles& tiles, const Pass& given) {
    Pass p = given;  // a copy can stay in registers across the tiles' instructions
    const float* a = p.x.data + p.words.begin;
    const Product product{a,         p.x.stride,     p.weights,        p.sums,
                          p.x.count, p.words.size(), p.words.begin > 0};
    multiply<Bf16>(tiles, product, [&](long) { p.prefetch(); });
  }
};

// The wide product of wide/product.h.
template <class Weights>
struct RotatedDot : WideMethod<ByteDot> {
  using Inputs = WideInputs<ByteDot>;
  static constexpr long kGroupWords = kWideGroup / 4;
  static constexpr bool kWidens = !std::is_same_v<Weights, RotatedInt8>;
  using Room = Piece<Weights, kWidens ? kWholeRowWords / kGroupWords : 1>;
  static long words(long inputs) { return round_up(inputs, kRotatedBlock) / 4; }
  static long line_of(long word) {
    return ceil_div(word, kGroupWords) + word / kBlockWords * Weights::kBlockLines;
  }
  static long place_of(long word) { return word / kGroupWords * sizeof(Inputs) / sizeof(float); }
  static Strip<const Line> weights_of(Strip<const Line> packed, long words, Room& room) {
    return room.of(packed, words / kBlockWords);
  }

  [[gnu::noinline]] static void run(Tiles& tiles, const Pass& given) {
    Pass p = given;
    Line dots[2 * kPassRows];
    const long groups = ceil_div(p.words.size(), kGroupWords);
    const long overlapped = p.x.count == kPassRows ? p.words.size() / kGroupWords : 0;
    if (p.words.begin == 0) std::fill_n(p.sums.lines, 2 * kPassRows, Line{});
    if (overlapped) run_overlapped(tiles, p, overlapped, dots);
    for (long group = overlapped; group < groups; group++) {
      multiply<int8_t>(tiles, product(p, group, dots), [&](long) { p.prefetch(); });
      add_scaled(p, group, dots, {0, p.x.count});
    }
  }

 private:
  // The vector units scale each group's integers while the tiles work out those of the next.
  INLINE static void run_overlapped(Tiles& tiles, Pass& p, long groups, Line* dots) {
    constexpr long kStepRows = kPassRows * kTileHeight / kGroupWords;
    auto whole = [&](long group) __attribute__((always_inline)) {
      Product whole = product(p, group, dots);
      whole.lines = kGroupWords;  // as a constant, so that its loop unrolls
      return whole;
    };
    multiply_tiles<int8_t, true>(tiles, whole(0), 0, [&](long) { p.prefetch(); });
    for (long group = 1; group < groups; group++) {
      auto beside = [&](long step) __attribute__((always_inline)) {
        add_scaled(p, group - 1, dots, {step * kStepRows, (step + 1) * kStepRows});
        p.prefetch();
      };
      multiply_tiles<int8_t, true>(tiles, whole(group), 0, beside);
    }
    add_scaled(p, groups - 1, dots, {0, kPassRows});
  }

  INLINE static const float* inputs_of(const Pass& p, long row, long group) {
    return p.x[row] + place_of(p.words.begin + group * kGroupWords);
  }
  INLINE static Product product(const Pass& p, long group, Line* dots) {
    const Strip<const Line> codes = p.weights.from(group * RotatedInt8::kGroupLines + 1);
    const long lines = std::min(kGroupWords, p.words.size() - group * kGroupWords);
    return {inputs_of(p, 0, group), p.x.stride, codes, {dots, kPassRows}, p.x.count, lines, false};
  }
  INLINE static void add_scaled(const Pass& p, long group, Line* lines, Range rows) {
    static_assert(!kHasTiles || kLanes == kPanelColumns);
    const Strip<Line> dots{lines, kPassRows}, sums{p.sums.lines, kPassRows};
    const Strip<const Line> header = p.weights.from(group * RotatedInt8::kGroupLines);
    const F32 weight_scales[] = {load(header.at(0, 0)), load(header.at(0, kPanelColumns))};
    const float* row = inputs_of(p, rows.begin, group);
    _Pragma("GCC unroll 8") for (long r = rows.begin; r < rows.end; r++, row += p.x.stride) {
      const Inputs& x = *reinterpret_cast<const Inputs*>(row);
      const F32 scale = splat(x.scale), offset = splat(x.offset);
      UNROLL for (int panel = 0; panel < 2; panel++) {
        const F32 dot = to_float(read<I32>(dots.at(r, panel * kPanelColumns)));
        float* sum = sums.at(r, panel * kPanelColumns);
        store(sum, load(sum) + (dot * scale + offset) * weight_scales[panel]);
      }
    }
  }
};

template <class Dot>
class TileTask {
 public:
  TileTask(const Linear& op, Range strips)
      : op_(op),
        strips_(strips),
        words_(Dot::words(op.x.width)),
        passes_(ceil_div(op.x.count, kPassRows)),
        streams_(passes_ == 1 && !Dot::kWidens),
        chunk_(streams_ || words_ <= kWholeRowWords ? words_ : kChunkWords) {}

  void run() {
    for (long word = 0; word < words_; word += chunk_) {
      for (long strip = strips_.begin; strip < strips_.end; strip++) {
        multiply_strip(strip, chunk_at(word));
      }
    }
  }

 private:
  static constexpr long kLine = sizeof(Line), kWord = sizeof(float);
  static const char* bytes(const void* address) { return static_cast<const char*>(address); }
  Range chunk_at(long word) const { return {word, std::min(word + chunk_, words_)}; }

  void multiply_strip(long strip, Range chunk) {
    Pass pass{};
    const Strip<const Line> packed = op_.weights(strip).from(Dot::line_of(chunk.begin));
    pass.weights = Dot::weights_of(packed, chunk.size(), room_);
    pass.words = chunk;
    aim_at_next_weights(pass, strip, chunk);
    const bool ends = chunk.end == words_;
    for (long index = 0; index < passes_; index++) {
      const Range rows{index * kPassRows, std::min(op_.x.count, (index + 1) * kPassRows)};
      const long place = chunk_ == words_ ? 0 : (strip - strips_.begin) * passes_ + index;
      pass.x = op_.x.part(rows);
      pass.sums = {sums_[place], kPassRows};
      pass.next_rows = ends ? outputs(rows, strip) : next_inputs(rows, strip, chunk);
      Dot::run(tiles_, pass);
      pass.next_weights.at += pass.next_weights.advance * chunk.size() / kTileHeight;
      if (ends) write_out(op_, pass.sums, rows, strip);
    }
  }

  // The passes share out the next strip. One that streams fetches just ahead of itself.
  void aim_at_next_weights(Pass& pass, long strip, Range chunk) const {
    constexpr long kLead = 64;
    const long steps = passes_ * chunk.size() / kTileHeight;
    if (!streams_ && ++strip == strips_.end) {
      strip = strips_.begin;
      chunk = chunk_at(chunk.end);
    }
    const Strip<const Line> next = op_.weights(strip);
    const long first = Dot::line_of(chunk.begin), lines = Dot::line_of(chunk.end) - first;
    const char* start = bytes(next.lines + (streams_ ? kLead : first));
    pass.next_weights = {start, ceil_div(lines, steps), kLine, ceil_div(lines * kLine, steps)};
    pass.next_panel = next.panel_stride * kLine;
  }

  // The strips share out the rows' next chunk.
  Prefetcher next_inputs(Range rows, long strip, Range chunk) const {
    const long share = ceil_div(rows.size(), strips_.size());
    const long row = rows.begin + (strip - strips_.begin) * share;
    if (row >= rows.end) return {};
    return {bytes(op_.x[row] + Dot::place_of(chunk.end)), share, op_.x.stride * kWord, kLine};
  }

  Prefetcher outputs(Range rows, long strip) const {
    if (passes_ == 1) return {};
    const long columns = op_.strip_columns();
    const char* first = bytes(op_.out[rows.begin] + op_.column_of(strip));
    return {first, columns / kPanelColumns, kLine, op_.out.stride * kWord};
  }

  const Linear op_;
  const Range strips_;
  const long words_, passes_;
  const bool streams_;  // whether each weight is read once, as it is packed
  const long chunk_;
  Tiles tiles_;
  typename Dot::Room room_;
  Line sums_[kMostTaskStrips * kMostTaskRows / kPassRows][2 * kPassRows];
};

template <class Dot>
struct TileMethod : Dot {
  static constexpr bool kTakesFloats = false, kOnTiles = true;
  static void compute(const Linear& op, Range strips) { TileTask<Dot>(op, strips).run(); }
};

}  // namespace kvrelay::KVRELAY_BUILD
