// Our kernels, called through at::linear, against ggml on the same 4096 x 4096 weights.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <iostream>

#include "benchmarks/interleave.h"
#include "torchsmash/fail.h"
#include "torchsmash/weights/packed_weight.h"
#include "torchsmash/weights/rounding.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash::benchmarks {
namespace {

constexpr int64_t kSize = 4096;
constexpr int kLayers = 32;  // 300 MB at 4 bits, so that no weight is in a cache when it is read.
constexpr int kRounds = 15;

ggml_context_ptr make_context() {
  const size_t bytes = 2 * kLayers * ggml_tensor_overhead() + ggml_graph_overhead();
  return ggml_context_ptr(ggml_init({.mem_size = bytes, .no_alloc = true}));
}

/// The buffer type in which ggml lays weights out for its fastest kernels.
ggml_backend_buffer_type_t repacking_buffer() {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  for (auto* type = list(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) {
    if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
  }
  fail("this ggml was built without repacking, and is no fair peer");
}

class GgmlLayers {
 public:
  GgmlLayers(const at::Tensor& weight, ggml_type type, ggml_backend_buffer_type_t buffer) {
    ggml_backend_cpu_set_n_threads(backend_.get(), at::get_num_threads());
    std::vector<char> blocks(ggml_row_size(type, kSize) * kSize);
    ggml_quantize_chunk(type, weight.const_data_ptr<float>(), blocks.data(), 0, kSize, kSize,
                        nullptr);
    for (auto& layer : layers_) layer = ggml_new_tensor_2d(context_.get(), type, kSize, kSize);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(context_.get(), buffer));
    for (auto* layer : layers_) ggml_backend_tensor_set(layer, blocks.data(), 0, blocks.size());
  }

  /// Multiplies `x` by `count` layers in one graph, leaves the last result in `y`, and returns the
  /// seconds of the computation alone.
  double run(const at::Tensor& x, int count, const at::Tensor& y) const {
    const ggml_context_ptr context = make_context();
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_tensor* input = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, kSize, x.size(0));
    ggml_tensor* output = nullptr;
    for (int i = 0; i < count; ++i) {
      output = ggml_mul_mat(context.get(), layers_.at(i), input);
      ggml_build_forward_expand(graph, output);
    }
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors(context.get(), backend_.get()));
    ggml_backend_buffer_clear(buffer.get(), 0);  // Takes the page faults out of the timing.
    ggml_backend_tensor_set(input, x.const_data_ptr(), 0, x.nbytes());
    const double seconds = seconds_of([&] { ggml_backend_graph_compute(backend_.get(), graph); });
    ggml_backend_tensor_get(output, y.data_ptr(), 0, y.nbytes());
    return seconds;
  }

 private:
  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  ggml_context_ptr context_ = make_context();
  ggml_backend_buffer_ptr buffer_;
  std::array<ggml_tensor*, kLayers> layers_ = {};
};

double run_linear(const std::vector<at::Tensor>& layers, const at::Tensor& x, int count,
                  at::Tensor& y) {
  return seconds_of([&] {
    for (int i = 0; i < count; ++i) y = at::linear(x, layers[i % layers.size()]);
  });
}

void compare(const at::Tensor& weight, const CodeFormat& format, ggml_type type) {
  const CompressedWeight compressed = round_to_nearest(weight, {0, 1}, format);
  std::vector<at::Tensor> ours;
  std::vector<at::Tensor> floats;
  for (int i = 0; i < kLayers; ++i) {
    pack(ours.emplace_back(at::empty_like(weight)), compressed);
    if (i < kLayers / 4) floats.push_back(weight.clone());
  }
  // ggml repacks Q8_0 on Arm only. Where it has two layouts, the faster one counts.
  std::vector<GgmlLayers> peers;
  peers.emplace_back(weight, type, ggml_backend_cpu_buffer_type());
  if (type == GGML_TYPE_Q4_0 || ggml_cpu_has_dotprod() != 0)
    peers.emplace_back(weight, type, repacking_buffer());

  for (const int64_t rows : {1, 16, 256}) {
    const int count = rows == 256 ? 4 : kLayers;
    const at::Tensor x = at::randn({rows, kSize});
    const at::Tensor their_y = at::empty({rows, kSize});
    at::Tensor our_y;
    at::Tensor float_y;
    std::vector<std::function<double()>> contenders = {
        [&] { return run_linear(ours, x, count, our_y); },
        [&] { return run_linear(floats, x, count, float_y); }};
    for (const GgmlLayers& peer : peers)
      contenders.emplace_back([&] { return peer.run(x, count, their_y); });
    const std::vector<Standing> standings = interleave(contenders, kRounds);
    if (((our_y - their_y).norm() / their_y.norm()).item<double>() > 1e-3) {
      fail("our results and ggml's differ at {} rows", rows);
    }
    const Standing best =
        *std::ranges::min_element(standings.begin() + 2, standings.end(), {}, &Standing::ratio);
    std::cout << fmt::format("| {} | {} | {:.2f} | {:.2f} | {:.2f}x | {:.2f} | {:.2f}x |\n",
                             compressed.format(), rows, 1000 * standings[0].seconds / count,
                             1000 * best.seconds / count, best.ratio,
                             1000 * standings[1].seconds / count, standings[1].ratio)
              << std::flush;
  }
}

void run() {
  const c10::InferenceMode inference;
  ggml_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
      },
      nullptr);
  ggml_cpu_init();
  std::cout << fmt::format(
      "Ours: {}. ggml {}: AVX2 {}, AVX-512 {}, VNNI {}, NEON {}. {} threads; medians of {} "
      "rounds.\n\n"
      "| Format | Rows | Ours, ms | ggml, ms | Gain | float32, ms | Gain |\n"
      "|---|---|---|---|---|---|---|\n",
      active_kernels().name, ggml_version(), ggml_cpu_has_avx2(), ggml_cpu_has_avx512(),
      ggml_cpu_has_avx512_vnni(), ggml_cpu_has_neon(), at::get_num_threads(), kRounds);
  const at::Tensor weight = at::randn({kSize, kSize}) * 0.02;
  compare(weight, {Grid::kGgmlQ4, 4}, GGML_TYPE_Q4_0);
  compare(weight, {Grid::kGgmlQ8, 8}, GGML_TYPE_Q8_0);
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main() try { torchsmash::benchmarks::run(); } catch (const torchsmash::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
