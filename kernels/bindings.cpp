#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <utility>

#include "runtime/program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace echoic;

namespace {

using Bytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using FeatureArray = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
template <class T>
using View = nb::ndarray<nb::numpy, T, nb::ndim<1>>;
using Matrices = std::vector<std::shared_ptr<Matrix>>;
using TableTuple = std::tuple<std::vector<int>, int, int>;
using KindTuple = std::tuple<std::vector<std::array<int, 4>>, std::vector<TableTuple>, int>;
using StateTuple = std::pair<std::vector<int>, decltype(StateTable::saves)>;
using DrawTuple = std::tuple<int, float, int, float, float, uint64_t, uint64_t, uint64_t, bool>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> to_vector(const Floats& array) {
  if (!array.is_valid()) return {};
  return {array.data(), array.data() + array.size()};
}

// The array's rows may be a slice of padded ones.
Rows to_rows(const Logits& array, size_t width) {
  require(array.shape(0) <= INT32_MAX && width > 0 && width <= (1 << 24),
          "the array's shape is out of range");
  const Rows rows{array.data(), int(array.shape(0)), int(width)};
  require(rows.count == 0 || (array.stride(1) == 1 &&
                              (rows.count == 1 || array.stride(0) == int64_t(rows.stride()))),
          "the array's rows are not padded to a multiple of 64");
  return rows;
}

Features to_features(const FeatureArray& array) {
  require(array.shape(0) <= INT32_MAX && array.shape(1) <= kMaxWidth,
          "the features are out of range");
  return {array.data(), int(array.shape(0)), int(array.shape(1))};
}

char* checked_page(const Pages& pages, int page) {
  require(page >= 0 && page < pages.count, "a page is out of range");
  return pages.page(page);
}

// Converts the arguments of `run` and `start`, and calls the method without the GIL.
template <auto kMethod>
auto launch(Program& program, std::vector<int> tokens, std::vector<int> positions,
            const std::vector<std::array<int, 3>>& spans, std::vector<KindTuple> kinds,
            std::vector<int> output_rows, const std::vector<Logits>& results,
            const FeatureArray& features, std::vector<int> feature_rows,
            const std::vector<std::array<int, 3>>& watches, const Logits& probabilities,
            std::vector<StateTuple> states,
            const std::vector<std::optional<std::shared_ptr<Adapter>>>& adapters) {
  Batch batch{std::move(tokens), std::move(positions), std::move(output_rows), {}, {}};
  for (const auto& [first_row, first_slot, rows] : spans)
    batch.spans.push_back({first_row, first_slot, rows});
  for (auto& [keys, tables, pages_per_block] : kinds) {
    KindBatch& kind = batch.kinds.emplace_back();
    for (const auto& row : keys) kind.keys.push_back({row[0], row[1], row[2], row[3]});
    for (auto& [pages, gap_start, gap_blocks] : tables)
      kind.tables.push_back({std::move(pages), gap_start, gap_blocks});
    kind.pages_per_block = pages_per_block;
  }
  if (features.is_valid()) batch.features = to_features(features);
  for (const auto& adapter : adapters) batch.adapters.push_back(adapter.value_or(nullptr));
  batch.feature_rows = std::move(feature_rows);
  for (const auto& [row, layer, head] : watches) batch.watches.push_back({row, layer, head});
  if (probabilities.is_valid()) {
    require(probabilities.shape(1) % kUnit == 0, "the probabilities do not match the padding");
    batch.probabilities = to_rows(probabilities, probabilities.shape(1));
  }
  for (auto& [pages, saves] : states) batch.states.push_back({std::move(pages), std::move(saves)});
  std::vector<Rows> rows;
  for (const Logits& result : results) {
    rows.push_back(to_rows(result, program.result_width(rows.size())));
    require(result.shape(1) == rows.back().stride(), "a result's array does not match the batch");
  }
  const nb::gil_scoped_release unlocked;
  return (program.*kMethod)(std::move(batch), rows);
}

template <auto kMethod>
void bind_launch(nb::class_<Program>& program, const char* name) {
  program.def(name, &launch<kMethod>, "tokens"_a, "positions"_a, "spans"_a, "kinds"_a,
              "output_rows"_a, "results"_a.noconvert(),
              "features"_a.noconvert().none() = nb::none(), "feature_rows"_a = std::vector<int>(),
              "captures"_a = std::vector<std::array<int, 3>>(),
              "probabilities"_a.noconvert().none() = nb::none(),
              "states"_a = std::vector<StateTuple>(), "adapters"_a = nb::tuple());
}

void bind_values(nb::module_& m) {
  nb::enum_<Format> formats(m, "Format");
  for (int index = 0; index < kFormats; ++index) formats.value(kLayouts[index].name, Format(index));
  m.def("column_bytes", column_bytes);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("gelu", Activation::kGelu)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("relu", Activation::kRelu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid)
      .value("clamped_gate", Activation::kClampedGate);
  nb::enum_<Routing>(m, "Routing")
      .value("softmax", Routing::kSoftmax)
      .value("softmax_of_chosen", Routing::kSoftmaxOfChosen)
      .value("sigmoid_input", Routing::kSigmoidInput)
      .value("sigmoid", Routing::kSigmoid)
      .value("sigmoid_of_chosen", Routing::kSigmoidOfChosen);
  nb::class_<Matrix>(m, "Matrix")
      .def("set_bias", [](Matrix& matrix, const Floats& bias) { matrix.set_bias(to_vector(bias)); })
      .def_prop_ro("nbytes",
                   [](const Matrix& matrix) {
                     return matrix.units * matrix.unit_bytes + matrix.scales.size() * sizeof(float);
                   })
      .def_prop_ro("memory",
                   [](const Matrix& matrix) {
                     return View<const uint8_t>(matrix.data, {matrix.units * matrix.unit_bytes});
                   })
      .def_prop_ro("scales", [](const Matrix& matrix) {
        return View<const float>(matrix.scales.data(), {matrix.scales.size()});
      });
  nb::class_<Adapter>(m, "Adapter")
      .def(nb::init<>())
      .def("add", [](Adapter& adapter, std::shared_ptr<Matrix> matrix, Format format,
                     const FeatureArray& a, const FeatureArray& b, const Floats& scales) {
        adapter.add(matrix, format, to_features(a), to_features(b), to_vector(scales));
      });
  nb::class_<Norm>(m, "Norm")
      .def(nb::init<>())
      .def("__init__", [](Norm* norm, const Floats& weights, float epsilon, const Floats& bias) {
        new (norm) Norm{to_vector(weights), epsilon, to_vector(bias)};
      });
  nb::class_<Pages>(m, "Pages")
      .def(nb::init<Format, int, int, int, int, int>())
      .def("view",
           [](const Pages& pool, int layers, int heads, int head_size) {
             return Pages(pool.format, pool.count, layers, heads, head_size, pool.block, &pool);
           })
      .def_ro("page_bytes", &Pages::page_bytes)
      .def("copy",
           [](Pages& pages, int from, int to) {
             std::memmove(checked_page(pages, to), checked_page(pages, from), pages.page_bytes);
           })
      .def(
          "memory",
          [](Pages& pages, int page) {
            return View<uint8_t>(checked_page(pages, page), {pages.page_bytes});
          },
          nb::rv_policy::reference_internal);
  nb::class_<Mapping>(m, "Memory").def("__init__", [](Mapping* memory, size_t bytes) {
    new (memory) Mapping(bytes);
    std::memset(memory->data(), 1, bytes);
  });
}

void bind_device(nb::module_& m) {
  m.def("supported_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet& set : supported_sets()) names.push_back(set.name);
    return names;
  });
  m.def("agrees_with_portable",
        [](const std::string& name) { return agrees_with_portable(find_set(name)); });
  nb::class_<Device>(m, "Device")
      .def("__init__", [](Device* device, const std::string& name,
                          int threads) { new (device) Device(find_set(name), threads); })
      .def(
          "new_matrix",
          [](Device& device, Format format, int outputs, int inputs, bool gated, const Floats& bias,
             std::vector<int> order, const Bytes& memory, const Floats& scales) {
            Packed packed;
            if (memory.is_valid()) {
              packed = {reinterpret_cast<const char*>(memory.data()), memory.size(),
                        to_vector(scales), std::make_shared<Bytes>(memory)};
            }
            return device.new_matrix(format, outputs, inputs, gated, to_vector(bias),
                                     std::move(order), memory.is_valid() ? &packed : nullptr);
          },
          "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "bias"_a, "order"_a = std::vector<int>(),
          "memory"_a.noconvert().none() = nb::none(), "scales"_a.none() = nb::none())
      .def(
          "pack",
          [](Device& device, Matrix& matrix, const Bytes& data, Format format, int first,
             int count) {
            device.pack(matrix, {reinterpret_cast<const char*>(data.data()), format, first, count},
                        data.size());
          },
          Unlocked())
      .def("sample",
           [](Device& device, const Logits& logits, const std::vector<DrawTuple>& tuples) {
             std::vector<Draw> draws;
             for (const DrawTuple& tuple : tuples)
               draws.push_back(std::apply([](auto... fields) { return Draw{fields...}; }, tuple));
             return device.sample(to_rows(logits, logits.shape(1)), draws);
           })
      .def(
          "score",
          [](Device& device, const Logits& logits, const std::vector<int>& rows,
             const std::vector<int>& tokens, const std::vector<int>& top) {
            std::vector<std::tuple<float, int, std::vector<int>, std::vector<float>>> tuples;
            for (Score& score : device.score(to_rows(logits, logits.shape(1)), rows, tokens, top)) {
              tuples.emplace_back(score.logprob, score.rank, std::move(score.top_tokens),
                                  std::move(score.top_logprobs));
            }
            return tuples;
          },
          Unlocked())
      .def(
          "note_tasks",
          [](Device& device, bool on) {
            const Device::Turn turn(device);
            device.work.is_noting = on;
            return std::exchange(device.work.notes, {});
          },
          Unlocked())
      .def("measure_bandwidth", &Device::measure_bandwidth, Unlocked())
      .def("measure_multiply_add", &Device::measure_multiply_add, Unlocked());
}

void bind_program(nb::module_& m) {
  nb::class_<Program> program(m, "Program");
  program.def(nb::init<std::shared_ptr<Device>>())
      .def("features", &Program::features)
      .def("join_rows", &Program::join_rows)
      .def("resume", &Program::resume, Unlocked())
      .def("stop", &Program::stop)
      .def("embed", &Program::embed, "table"_a, "scale"_a, "takes_media"_a = true)
      .def("media_columns", &Program::media_columns)
      .def("pick", &Program::pick)
      .def("constant", &Program::constant)
      .def("clamp", &Program::clamp)
      .def("columns", &Program::columns)
      .def("concatenate", &Program::concatenate)
      .def("elementwise",
           [](Program& program, int in, const Norm& norm, int groups, Activation activation,
              float scale, int multiplier, int residual) {
             return program.elementwise(in, {norm, groups, activation, scale}, multiplier,
                                        residual);
           })
      .def("linear",
           [](Program& program, int in, std::shared_ptr<Matrix> matrix, const Norm& norm,
              Activation activation, float soft_cap, int residual) {
             return program.linear(in, matrix, {norm, activation, soft_cap}, residual);
           })
      .def("experts",
           [](Program& program, int in, int router, Matrices gate_and_up, Matrices down, int chosen,
              Routing routing, Activation activation, const Floats& choice_bias, float epsilon,
              float scale, const Floats& expert_scales, int groups, int chosen_groups,
              int residual) {
             return program.experts(
                 in, router,
                 {gate_and_up, down, chosen, routing, activation, to_vector(choice_bias), epsilon,
                  scale, to_vector(expert_scales), groups, chosen_groups},
                 residual);
           })
      .def(
          "rotation",
          [](Program& program, std::vector<double> frequencies, std::vector<int> axes,
             double amplitude, double query_growth, int growth_period, int kind,
             int growth_offset) {
            return program.rotation(
                {frequencies, axes, amplitude, query_growth, growth_period, growth_offset}, kind);
          },
          "frequencies"_a, "axes"_a, "amplitude"_a, "query_growth"_a, "growth_period"_a, "kind"_a,
          "growth_offset"_a = 1)
      .def("attention",
           [](Program& program, int in, int rotation, std::shared_ptr<Pages> pages, int kind,
              int layer, int heads, float scale, float soft_cap, const Norm& query_norm,
              const Norm& key_norm, const Floats& bias, const Floats& sink_logits, bool watched) {
             return program.attention(in, rotation,
                                      {kind, layer, heads, scale, soft_cap, query_norm, key_norm,
                                       to_vector(bias), to_vector(sink_logits)},
                                      pages, watched);
           })
      .def("convolution",
           [](Program& program, int in, std::shared_ptr<Pages> pool, size_t offset, int taps,
              const Floats& weights, const Floats& bias, Activation activation) {
             return program.convolution(
                 in, {offset, taps, to_vector(weights), to_vector(bias), activation}, pool);
           })
      .def("recurrence",
           [](Program& program, int in, int gates, std::shared_ptr<Pages> pool, size_t offset,
              bool delta, int heads, int groups, int key_size, int value_size, bool tiled,
              const Floats& rates, const Floats& step_bias, const Floats& skip) {
             return program.recurrence(in, gates,
                                       {offset, delta, heads, groups, key_size, value_size, tiled,
                                        to_vector(rates), to_vector(step_bias), to_vector(skip)},
                                       pool);
           })
      .def("embed_positions", &Program::embed_positions)
      .def("unfold", &Program::unfold)
      .def("log_mel", &Program::log_mel)
      .def("output_rows", &Program::output_rows)
      .def("finish", &Program::finish)
      .def("cancel", &Program::cancel)
      .def("result_width", &Program::result_width);
  bind_launch<&Program::run>(program, "run");
  bind_launch<&Program::start>(program, "start");
}

}  // namespace

NB_MODULE(_native, m) {
  // Engines that live until the interpreter exits are no leak.
  nb::set_leak_warnings(false);
  m.attr("ROW_PADDING") = kUnit;
  m.attr("MAX_HEAD_SIZE") = kMaxHead;
  bind_values(m);
  bind_device(m);
  bind_program(m);
}
