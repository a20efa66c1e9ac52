// Usage: contender JSON
// One side of a comparison in speed.py. It prints a line of JSON about itself. Then, for each line
// "THREADS INPUTS" that it reads, it takes a turn and prints the seconds of one call.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/version.h>

#include <iostream>

#include "benchmarks/ggml_layers.h"
#include "torchsmash/base/parallel.h"
#include "torchsmash/hub.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"
#include "torchsmash/weights/packed/weight_memory.h"

namespace torchsmash::benchmarks {
namespace {

using nlohmann::json;

struct Contender {
  json facts = json::object();
  std::function<double(int64_t inputs)> turn;
};

/// Multiplies `x` by the next `count` layers, leaves the last result in `y`, and returns the
/// seconds.
using Layers = std::function<double(const at::Tensor& x, int64_t count, at::Tensor& y)>;

template <typename Layer, typename Apply>
Layers in_turn(std::vector<Layer> layers, Apply apply) {
  return [layers = std::move(layers), apply, next = size_t{0}](const at::Tensor& x, int64_t count,
                                                               at::Tensor& y) mutable {
    return seconds_of([&] {
      for (int64_t i = 0; i < count; ++i) y = apply(x, layers[next++ % layers.size()]);
    });
  };
}

/// As many results of `make` as keep each out of the caches until its next use.
template <typename Make>
auto copies(const json& spec, int64_t layer_bytes, json& facts, const Make& make) {
  facts["bytes"] = layer_bytes;
  std::vector<decltype(make())> layers(spec.at("bytes_in_turn").get<int64_t>() / layer_bytes + 1);
  std::ranges::generate(layers, make);
  return layers;
}

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight) { return at::linear(x, weight); }

Layers our_layers(const json& spec, const at::Tensor& weight, json& facts) {
  const torch::nn::Linear layer(
      torch::nn::LinearOptions(weight.size(1), weight.size(0)).bias(false));
  layer->weight.copy_(weight);
  SmashConfig config;
  for (const json& algorithm : spec.at("algorithms")) config.add(algorithm.get<std::string>());
  if (!spec.at("algorithms").empty()) smash(layer, config);
  CompressedWeight compressed =
      is_packed(layer->weight) ? source_of(layer->weight)->packed->unpack() : float_weight(weight);
  constexpr float kMedianMagnitude = 0.6745F;  // Of the inputs, which are normal.
  if (spec.value("skips_half", false)) compressed.input_thresholds = at::tensor({kMedianMagnitude});
  facts["kernel"] = kernel_for(compressed);
  const auto make = [&] {
    at::Tensor copy = at::empty_like(weight);
    pack(copy, compressed);
    return copy;
  };
  return in_turn(copies(spec, resident_bytes_of(compressed), facts, make), linear);
}

c10::IValue call_op(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack.front();
}

/// As `torch.ao.quantization.quantize_dynamic` makes them.
Layers fbgemm_layers(const json& spec, const at::Tensor& weight, json& facts) {
  if (std::ranges::count(at::Context::supportedQEngines(), at::kFBGEMM) == 0) return nullptr;
  at::globalContext().setQEngine(at::kFBGEMM);
  const at::Tensor codes = at::quantize_per_channel(
      weight, weight.abs().amax(1) / 127, at::zeros({weight.size(0)}, at::kLong), 0, at::kQInt8);
  const auto make = [&] { return call_op("quantized::linear_prepack", {codes, c10::IValue()}); };
  return in_turn(
      copies(spec, weight.numel(), facts, make), [](const at::Tensor& x, const c10::IValue& layer) {
        return call_op("quantized::linear_dynamic", {x, layer, /*reduce_range=*/true}).toTensor();
      });
}

Layers ggml_layers(const json& spec, const at::Tensor& weight, json& facts) {
  const auto layers = std::make_shared<GgmlLayers>(weight, spec.at("type").get<std::string>(),
                                                   spec.at("repacked"), spec.at("bytes_in_turn"));
  if (!layers->is_available()) return nullptr;
  facts["bytes"] = layers->layer_bytes();
  return [layers](const at::Tensor& x, int64_t count, at::Tensor& y) {
    return layers->run(x, count, y);
  };
}

Contender layer_contender(const json& spec) {
  const at::Tensor weight = at::randn({spec.at("rows"), spec.at("columns")}) * 0.02;
  const std::string kind = spec.at("kind");
  Contender result;
  json& facts = result.facts;
  const Layers layers =
      kind == "ours"   ? our_layers(spec, weight, facts)
      : kind == "ggml" ? ggml_layers(spec, weight, facts)
      : kind == "fbgemm"
          ? fbgemm_layers(spec, weight, facts)
          : in_turn(copies(spec, 4 * weight.numel(), facts, [&] { return weight.clone(); }),
                    linear);
  if (!layers) return {{{"available", false}}};
  const at::Tensor probe = at::randn({1, weight.size(1)});
  const at::Tensor exact = at::linear(probe, weight);
  at::Tensor y;
  layers(probe, 1, y);
  facts["error"] = ((y - exact).norm() / exact.norm()).item<double>();
  result.turn = [layers, probe, count = spec.at("layers_in_turn").get<int64_t>()](int64_t inputs) {
    const at::Tensor x = at::randn({inputs, probe.size(1)});
    const int64_t calls = inputs == 1 ? 4 * count : count;
    at::Tensor last;
    layers(probe, count, last);  // Wakes the threads.
    return layers(x, calls, last) / static_cast<double>(calls);
  };
  return result;
}

/// Only reads memory, in several streams to keep most requests in flight. A call is one byte.
Contender reader(const json& spec) {
  constexpr int64_t kStreams = 8;
  constexpr int64_t kPiece = 1 << 20;
  const int64_t pieces = spec.at("bytes_in_turn").get<int64_t>() / kPiece;
  const std::shared_ptr<std::byte> memory = allocate_weight(pieces * kPiece);
  std::fill_n(memory.get(), pieces * kPiece, std::byte{1});
  const auto read = [=](int64_t begin, int64_t end) {
    for (const std::byte* piece = memory.get() + begin * kPiece; begin < end;
         ++begin, piece += kPiece) {
      for (int64_t line = 0; line < kPiece / kStreams; line += kernels::kLineBytes) {
        for (int64_t stream = 0; stream < kStreams; ++stream) {
          const std::byte* const at = piece + stream * kPiece / kStreams + line;
          __builtin_prefetch(at + 1024);
          [[maybe_unused]] const std::byte value = *static_cast<const volatile std::byte*>(at);
        }
      }
    }
  };
  return {
      {{"kernels", active_kernels().name}, {"libtorch", TORCH_VERSION}, {"ggml", ggml_version()}},
      [=](int64_t) {
        return seconds_of([&] { parallel_for(0, pieces, 1, read); }) /
               static_cast<double>(pieces * kPiece);
      }};
}

/// A call is a token: one that is decoded if `inputs` is 1, and else one of a prompt so long.
/// Decoding starts after `context` tokens, if there are any.
Contender language_model(const json& spec) {
  const hub::LanguageModel model = hub::load_language_model(spec.at("model").get<std::string>());
  const int64_t decoded = spec.at("decoded_tokens");
  const int64_t context = spec.at("context");
  return {.turn = [=](int64_t inputs) {
    if (inputs == 1 && context == 0)
      return 1 / hub::generate(model, "Once", {.max_tokens = decoded, .stop_at_end_token = false})
                     .tokens_per_second;
    const c10::InferenceMode inference;
    hub::KvCache cache;
    const auto take = [&](int64_t tokens) {
      const at::Tensor ids = at::randint(model.network().vocabulary_size(), {1, tokens});
      return seconds_of([&] { model.network().next_logits(ids, cache); });
    };
    if (inputs > 1) return take(inputs) / static_cast<double>(inputs);
    take(context);
    double seconds = 0;
    for (int64_t i = 0; i < decoded; ++i) seconds += take(1);
    return seconds / static_cast<double>(decoded);
  }};
}

void run(const json& spec) {
  const at::NoGradGuard no_grad;
  const std::string kind = spec.at("kind");
  const Contender contender = kind == "read"       ? reader(spec)
                              : kind == "language" ? language_model(spec)

                                                   : layer_contender(spec);
  std::cout << contender.facts << '\n' << std::flush;
  int threads = 0;
  for (int64_t inputs = 0; std::cin >> threads >> inputs;) {
    at::set_num_threads(threads);
    std::cout << contender.turn(inputs) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace torchsmash::benchmarks

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: contender JSON");
  torchsmash::benchmarks::run(nlohmann::json::parse(argv[1]));
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
