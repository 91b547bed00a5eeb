// The Python face of the library. It takes plain buffers, so it works beside any version of torch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "hang_timer.h"
#include "workspace.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvrelay {
namespace {

template <class T, int dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<dimensions>, nb::c_contig, nb::device::cpu>;

Range range_of(nb::handle range) {
  return {nb::cast<long>(range.attr("start")), nb::cast<long>(range.attr("stop"))};
}

// Never a converted copy, so the memory lives as long as `owner`.
template <class T, int dimensions = 1>
Array<T, dimensions> field(nb::handle owner, const char* name) {
  return nb::cast<Array<T, dimensions>>(owner.attr(name), /*convert=*/false);
}

Batch batch_of(nb::handle batch) {
  const auto tokens = field<int32_t>(batch, "tokens"), starts = field<int32_t>(batch, "starts");
  const auto firsts = field<int32_t>(batch, "firsts"), rows = field<int32_t>(batch, "sample_rows");
  const auto shifts = field<int32_t>(batch, "rope_shifts");
  const auto adapters = field<int32_t>(batch, "adapters");
  const auto tables = field<int32_t, 2>(batch, "tables");
  const auto temperatures = field<float>(batch, "temperatures");
  const auto top_ps = field<float>(batch, "top_ps");
  const auto keys = field<uint64_t>(batch, "noise_keys");
  const auto sampled = field<int32_t>(batch, "sampled");
  const size_t sequences = firsts.size(), samples = rows.size();
  require(starts.size() == sequences + 1 && tables.shape(0) == sequences &&
              shifts.size() == sequences &&
              static_cast<size_t>(starts(sequences)) == tokens.size() &&
              adapters.size() == tokens.size() && temperatures.size() == samples &&
              top_ps.size() == samples && keys.size() == samples && sampled.size() == samples,
          "the batch's arrays differ in length");
  return {static_cast<long>(sequences),
          static_cast<long>(tables.shape(1)),
          nb::cast<long>(batch.attr("table_columns")),
          static_cast<long>(samples),
          tokens.data(),
          adapters.data(),
          starts.data(),
          firsts.data(),
          shifts.data(),
          tables.data(),
          rows.data(),
          temperatures.data(),
          top_ps.data(),
          keys.data(),
          sampled.data()};
}

States states_of(nb::handle batch, const Batch& rows, const Array<float, 2>& states) {
  const auto sources = field<int32_t>(batch, "state_sources");
  const auto targets = field<int32_t>(batch, "state_targets");
  require(
      std::cmp_equal(sources.size(), rows.sequences) && std::cmp_equal(targets.size(), rows.rows()),
      "the batch's arrays differ in length");
  const int64_t* shape = states.shape_ptr();
  return {states.data(), shape[0], shape[1], sources.data(), targets.data()};
}

// `bytes` is the cache with its last axis viewed as bytes.
KvCache kv_of(const Array<uint8_t, 6>& bytes, KvType type) {
  require(bytes.shape(3) == 2, "not a KV cache");
  const int64_t* shape = bytes.shape_ptr();
  const long dim = type == KvType::kInt8 ? shape[5] - kKvScaleBytes
                                         : shape[5] / (type == KvType::kFloat32 ? 4 : 2);
  return {bytes.data(), type, shape[0], shape[1], shape[2], shape[4], dim};
}

const Kernels& kernels_named(const std::string& name) {
  for (const Build& build : supported_builds()) {
    if (name == build.name) return *build.kernels;
  }
  throw std::invalid_argument("this CPU cannot run the kernels " + name);
}

// Keeps the loaded batch's arrays alive.
struct BoundWorkspace : Workspace {
  using Workspace::Workspace;
  nb::object batch;
  Array<uint8_t, 6> kv;
  std::optional<Array<float, 2>> states;
};

void bind_operands(nb::module_& m) {
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("bfloat16", Format::kBfloat16)
      .value("float16", Format::kFloat16)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("rotated_int8", Format::kRotatedInt8)
      .value("rotated_int4", Format::kRotatedInt4)
      .value("q8_0", Format::kQ8_0)
      .value("q5_0", Format::kQ5_0)
      .value("q4_0", Format::kQ4_0)
      .value("iq4_nl", Format::kIq4Nl)
      .value("mxfp4", Format::kMxfp4)
      .value("iq4_xs", Format::kIq4Xs)
      .value("q3_k", Format::kQ3K)
      .value("q4_k", Format::kQ4K)
      .value("q5_k", Format::kQ5K)
      .value("q6_k", Format::kQ6K);
  nb::enum_<KvType>(m, "KvType")
      .value("float32", KvType::kFloat32)
      .value("bfloat16", KvType::kBfloat16)
      .value("float16", KvType::kFloat16)
      .value("int8", KvType::kInt8);
  nb::enum_<Extent>(m, "Extent")
      .value("BATCH", Extent::kBatch)
      .value("TILE", Extent::kTile)
      .value("SAMPLES", Extent::kSamples);
  nb::class_<Buffer>(m, "Buffer").def(nb::init<long, Extent>());
  nb::class_<Value>(m, "Value").def(nb::init<size_t, long, long>());
  nb::class_<Vector>(m, "Vector")
      .def(
          "__init__",
          [](Vector* self, Array<const float> values) {
            new (self) Vector{values.data(), static_cast<long>(values.size())};
          },
          "values"_a.noconvert(), nb::keep_alive<1, 2>());
  nb::class_<Weight>(m, "Weight")
      .def(
          "__init__",
          [](Weight* self, Array<const uint8_t> packed, Format format, long outputs, long inputs,
             long crossover) {
            const Weight weight{reinterpret_cast<const Line*>(packed.data()), format, outputs,
                                inputs, crossover};
            require(packed.size() == weight.bytes() &&
                        reinterpret_cast<uintptr_t>(packed.data()) % sizeof(Line) == 0,
                    "packed weights have the wrong size or alignment");
            new (self) Weight(weight);
          },
          "packed"_a.noconvert(), "format"_a, "outputs"_a, "inputs"_a, "crossover"_a,
          nb::keep_alive<1, 2>());
}

void bind_lora(nb::module_& m) {
  nb::class_<LoraTerm>(m, "LoraTerm")
      .def(
          "__init__",
          [](LoraTerm* self, Array<const uint8_t> a, Array<const uint8_t> b, Format format,
             long adapter, long column, long rank, long inputs, long outputs) {
            const size_t item = format == Format::kFloat32 ? 4 : 2;
            const bool floats =
                item == 4 || format == Format::kBfloat16 || format == Format::kFloat16;
            require(floats && 0 < rank && rank <= kMaxLoraRank &&
                        a.size() == item * round_up(rank, kPanelColumns) * inputs &&
                        b.size() == item * round_up(outputs, kPanelColumns) * rank,
                    "an adapter's factors have the wrong size or type");
            new (self) LoraTerm{a.data(), b.data(), format, adapter, column, rank, inputs, outputs};
          },
          "a"_a.noconvert(), "b"_a.noconvert(), "format"_a, "adapter"_a, "column"_a, "rank"_a,
          "inputs"_a, "outputs"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

void bind_pool(nb::module_& m) {
  m.attr("MARK_BYTES") = sizeof(CoreMarks::Mark);
  nb::class_<Pool>(m, "Pool")
      .def(
          "__init__",
          [](Pool* self, const std::vector<int>& own, const std::vector<int>& borrowable,
             Array<uint8_t> marks, bool pin) {
            auto marked = [&](size_t cpu) { return cpu < marks.size() / sizeof(CoreMarks::Mark); };
            require(!own.empty() && std::ranges::all_of(own, marked) &&
                        std::ranges::all_of(borrowable, marked),
                    "a pool needs a CPU of its own, and a mark for every CPU");
            new (self) Pool(own, borrowable, reinterpret_cast<CoreMarks::Mark*>(marks.data()), pin);
          },
          "own"_a, "borrowable"_a, "marks"_a.noconvert(), "pin"_a, nb::keep_alive<1, 4>())
      .def("pin_caller", &Pool::pin_caller)
      .def("assign", &Pool::assign)
      .def("pinned", &Pool::pinned)
      .def("progress", &Pool::progress)
      .def("rest", &Pool::rest)
      .def("width", &Pool::width);
}

// An op's arguments have the names that engine/graph/ops/ gives them.
void bind_graph(nb::module_& m) {
  nb::class_<Graph>(m, "Graph")
      .def("__init__",
           [](Graph* self, const std::string& build, std::vector<Buffer> buffers, long layers,
              long kv_heads, long head_dim) {
             new (self) Graph(kernels_named(build), std::move(buffers), layers, kv_heads, head_dim);
           })
      .def("set_shape", &Graph::set_shape, "layer"_a, "heads"_a, "dim"_a)
      .def("has_rowwise", &Graph::has_rowwise, "op"_a)
      .def("rowwise", &Graph::rowwise, "op"_a, "out"_a, "arguments"_a)
      .def("embed", &Graph::embed, "out"_a, "table"_a)
      .def("linear", &Graph::linear, "out"_a, "x"_a, "weight"_a, "bias"_a.none(),
           "residual"_a.none())
      .def("gated_linear", &Graph::gated_linear, "out"_a, "both"_a, "x"_a, "weight"_a,
           "bias"_a.none(), "gelu"_a)
      .def("gelu_linear", &Graph::gelu_linear, "out"_a, "x"_a, "weight"_a, "bias"_a.none(),
           "approximate"_a)
      .def("add_features", &Graph::add_features, "out"_a, "x"_a, "features"_a, "mask"_a,
           "replaces"_a)
      .def("add_rows", &Graph::add_rows, "out"_a, "x"_a, "table"_a, "indices"_a)
      .def("self_attention", &Graph::self_attention, "out"_a, "queries"_a, "keys"_a, "values"_a,
           "scale"_a, "window"_a, "causal"_a, "bias"_a.none(), "key_counts"_a = nb::none())
      .def("mean_rows", &Graph::mean_rows, "out"_a, "x"_a)
      .def("add_lora", &Graph::add_lora, "y"_a, "x"_a, "lora"_a)
      .def("route", &Graph::route, "out"_a, "logits"_a, "count"_a, "normalize"_a,
           "scales"_a = nb::none())
      .def("sigmoid_route", &Graph::sigmoid_route, "out"_a, "logits"_a, "count"_a, "normalize"_a,
           "bias"_a.none(), "groups"_a, "top_groups"_a)
      .def("experts", &Graph::experts, "out"_a, "x"_a, "routes"_a, "gate_up"_a, "down"_a,
           "activation"_a = "silu", "gate_up_bias"_a = nb::none(), "down_bias"_a = nb::none(),
           "weighs_inputs"_a = false)
      .def("rope_angles", &Graph::rope_angles, "out"_a, "frequencies"_a, "magnitude"_a)
      .def("rope", &Graph::rope, "out"_a, "x"_a, "angles"_a, "interleaved"_a, "head_dim"_a)
      .def("store_kv", &Graph::store_kv, "keys"_a, "values"_a, "layer"_a)
      .def("attention", &Graph::attention, "out"_a, "queries"_a, "layer"_a, "scale"_a, "window"_a,
           "chunked"_a = false, "sinks"_a = nb::none(), "both_ways"_a = nb::none())
      .def("cross_attention", &Graph::cross_attention, "out"_a, "queries"_a, "layer"_a, "scale"_a,
           "keys"_a)
      .def("sigmoid_mul", &Graph::sigmoid_mul, "out"_a, "gate"_a, "x"_a)
      .def("gather_columns", &Graph::gather_columns, "out"_a, "x"_a, "run"_a, "order"_a)
      .def("causal_conv", &Graph::causal_conv, "out"_a, "x"_a, "weight"_a, "bias"_a.none(),
           "state"_a)
      .def("gated_delta_rule", &Graph::gated_delta_rule, "out"_a, "queries"_a, "keys"_a, "values"_a,
           "dt"_a, "beta"_a, "a_log"_a, "dt_bias"_a, "key_heads"_a, "tiled"_a, "state"_a)
      .def("selective_scan", &Graph::selective_scan, "out"_a, "queries"_a, "keys"_a, "values"_a,
           "dt"_a, "a_log"_a, "dt_bias"_a, "skip"_a, "key_heads"_a, "state"_a)
      .def("sample_rows", &Graph::sample_rows, "out"_a, "x"_a)
      .def("sample", &Graph::sample, "logits"_a);
}

void bind_workspace(nb::module_& m) {
  nb::class_<BoundWorkspace>(m, "Workspace")
      .def(
          "__init__",
          [](BoundWorkspace* self, const Graph& graph, Pool& pool, long rows, long tile_rows,
             long sequences, long samples) {
            new (self) BoundWorkspace(graph, pool, {rows, tile_rows, sequences, samples});
          },
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def(
          "load",
          [](BoundWorkspace& self, nb::object batch, Array<uint8_t, 6> kv, KvType type,
             std::optional<Array<float, 2>> states) {
            Batch rows = batch_of(batch);
            if (states) rows.states = states_of(batch, rows, *states);
            self.load(rows, kv_of(kv, type));
            self.batch = batch;
            self.kv = kv;
            self.states = states;
          },
          "batch"_a, "kv"_a.noconvert(), "type"_a, "states"_a.noconvert() = nb::none())
      .def("run",
           [](BoundWorkspace& self, nb::handle ops, nb::handle rows, nb::handle heads) {
             const Range op_range = range_of(ops);
             const Range row_range = range_of(rows);
             const Range head_range = range_of(heads);
             const nb::gil_scoped_release unlocked;
             self.run(op_range, row_range, head_range);
           })
      .def(
          "buffer",
          [](BoundWorkspace& self, size_t index) {
            const Rows rows = self.buffer(index);
            const size_t shape[] = {static_cast<size_t>(rows.count),
                                    static_cast<size_t>(rows.width)};
            const int64_t strides[] = {rows.stride, 1};
            return nb::ndarray<nb::numpy, float>(rows.data, 2, shape, nb::handle(), strides);
          },
          nb::rv_policy::reference_internal);
}

}  // namespace
}  // namespace kvrelay

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // a node holds its graph and pool until it exits
  m.def("builds", [] {
    std::vector<std::string> names;
    for (const auto& build : kvrelay::supported_builds()) names.push_back(build.name);
    return names;
  });
  m.def("set_hang_timer", &kvrelay::set_hang_timer);
  kvrelay::bind_operands(m);
  kvrelay::bind_lora(m);
  kvrelay::bind_pool(m);
  kvrelay::bind_graph(m);
  kvrelay::bind_workspace(m);
}
