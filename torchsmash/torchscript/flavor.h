#pragma once

namespace torchsmash {

/// How a TorchScript file holds compressed weights.
enum class Flavor {
  /// Stock ops dequantize each weight on every call, so any LibTorch runs the file, but slowly.
  kPortable,
  /// A custom op of this library runs the packed weights, also after a plain `torch::jit::load`.
  kRuntime,
};

}  // namespace torchsmash
