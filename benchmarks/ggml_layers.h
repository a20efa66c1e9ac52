#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpp.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include "benchmarks/interleave.h"
#include "torchsmash/base/fail.h"

namespace torchsmash::benchmarks {

/// Copies of one weight in a ggml type.
class GgmlLayers {
 public:
  /// Makes as many as fill `bytes`.
  GgmlLayers(const at::Tensor& weight, std::string_view type_name, bool repacked, int64_t bytes) {
    ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    ggml_cpu_init();
    const ggml_type type = type_named(type_name);
    const int64_t rows = weight.size(0);
    const int64_t columns = weight.size(1);
    std::vector<char> blocks(ggml_row_size(type, columns) * rows);
    layer_bytes_ = std::ssize(blocks);
    ggml_quantize_chunk(type, weight.data_ptr<float>(), blocks.data(), 0, rows, columns, nullptr);
    layers_.resize(bytes / layer_bytes_ + 1);
    context_ = make_context();
    for (auto& layer : layers_) layer = ggml_new_tensor_2d(context_.get(), type, columns, rows);
    buffer_.reset(ggml_backend_alloc_ctx_tensors_from_buft(
        context_.get(), repacked ? repacking_buffer() : ggml_backend_cpu_buffer_type()));
    // On this CPU ggml may have no second layout for the type.
    if (repacked && layers_[0]->extra == nullptr) layers_.clear();
    for (auto* layer : layers_) ggml_backend_tensor_set(layer, blocks.data(), 0, blocks.size());
  }

  bool is_available() const { return !layers_.empty(); }
  int64_t layer_bytes() const { return layer_bytes_; }

  /// Multiplies `x` by the next `count` layers in one graph, leaves the last result in `y`, and
  /// returns the seconds of the computation alone.
  double run(const at::Tensor& x, int64_t count, at::Tensor& y) {
    ggml_backend_cpu_set_n_threads(backend_.get(), at::get_num_threads());
    const ggml_context_ptr context = make_context();
    ggml_cgraph* graph = ggml_new_graph(context.get());
    ggml_tensor* input = ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, x.size(1), x.size(0));
    ggml_tensor* output = nullptr;
    for (int64_t i = 0; i < count; ++i) {
      output = ggml_mul_mat(context.get(), layers_[next_++ % layers_.size()], input);
      ggml_build_forward_expand(graph, output);
    }
    const ggml_backend_buffer_ptr buffer(
        ggml_backend_alloc_ctx_tensors(context.get(), backend_.get()));
    ggml_backend_buffer_clear(buffer.get(), 0);  // Takes the page faults out of the timing.
    // One place for all results, as our layers reuse the memory of theirs.
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i)
      ggml_graph_node(graph, i)->data = output->data;
    ggml_backend_tensor_set(input, x.const_data_ptr(), 0, x.nbytes());
    const double seconds = seconds_of([&] { ggml_backend_graph_compute(backend_.get(), graph); });
    y = at::empty({x.size(0), layers_[0]->ne[1]});
    ggml_backend_tensor_get(output, y.data_ptr(), 0, y.nbytes());
    return seconds;
  }

 private:
  static ggml_type type_named(std::string_view name) {
    for (const ggml_type type : {GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, GGML_TYPE_Q4_0, GGML_TYPE_Q4_K,
                                 GGML_TYPE_Q5_0, GGML_TYPE_Q5_K, GGML_TYPE_Q8_0}) {
      if (name == ggml_type_name(type)) return type;
    }
    fail("no ggml type '{}' is measured", name);
  }

  /// The buffer type in which ggml lays weights out for its fastest kernels.
  static ggml_backend_buffer_type_t repacking_buffer() {
    ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
    const auto list = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
    for (auto* type = list(ggml_backend_reg_dev_get(cpu, 0)); *type != nullptr; ++type) {
      if (std::string_view(ggml_backend_buft_name(*type)) == "CPU_REPACK") return *type;
    }
    fail("this ggml was built without repacking, and is no fair peer");
  }

  ggml_context_ptr make_context() const {
    const size_t bytes =
        (layers_.size() + GGML_DEFAULT_GRAPH_SIZE) * ggml_tensor_overhead() + ggml_graph_overhead();
    return ggml_context_ptr(ggml_init({.mem_size = bytes, .no_alloc = true}));
  }

  ggml_backend_ptr backend_{ggml_backend_cpu_init()};
  std::vector<ggml_tensor*> layers_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr buffer_;
  int64_t layer_bytes_ = 0;
  size_t next_ = 0;
};

}  // namespace torchsmash::benchmarks
