// Usage: logits MODEL OUTPUT IDS...
// Saves the logits of a batch of two sequences, the ids and their reverse: from one pass, and
// piece by piece through the KV cache, which the variable KV_BITS can quantize. The first
// sequence also goes through the cache alone.
#include <iostream>

#include "torchsmash/hub.h"
#include "torchsmash/io/safetensors.h"

namespace {

at::Tensor cached_logits(torchsmash::hub::CausalLm& network, const at::Tensor& ids) {
  torchsmash::hub::KvCache cache;
  std::vector<at::Tensor> pieces;
  while (cache.length() < ids.size(1)) {
    const int64_t step = pieces.size() % 4 == 0 ? 7 : 1;
    const at::Tensor piece = ids.slice(1, cache.length(), cache.length() + step);
    torchsmash::hub::KvCache branch = cache;
    pieces.push_back(network.forward(piece, cache));
    network.forward(at::zeros_like(piece), branch);  // Must leave `cache` alone.
  }
  return at::cat(pieces, 1);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) return 2;
  torchsmash::hub::LoadOptions options;
  if (const char* bits = std::getenv("KV_BITS")) options.kv_bits = std::stoi(bits);
  const auto model = torchsmash::hub::load_language_model(argv[1], options);
  std::vector<int64_t> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));
  const at::Tensor ids = at::stack({at::tensor(tokens), at::tensor(tokens).flip(0)});

  const at::NoGradGuard no_grad;
  const torchsmash::Safetensors file = {
      .tensors = {{"whole", model.network().forward(ids)},
                  {"cached", cached_logits(model.network(), ids)},
                  {"alone", cached_logits(model.network(), ids.slice(0, 0, 1))}}};
  file.write(argv[2]);
} catch (const torchsmash::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
