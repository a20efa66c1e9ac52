#pragma once

namespace torchsmash {

/// Changes how this thread runs models, while it lives.
class ThreadMode {
 public:
  enum Kind {
    /// Graphs run op by op, so that an observer sees every op.
    kOpByOp,

    /// Linear layers may quantize per token. Programs and TorchScript run so, also in the quality
    /// check. Module trees do not, so that a language model's prefill rounds as its decode does.
    kPerToken,

    /// A model rounds as it will in use. A working copy runs fused, and with `kPerToken` few tokens
    /// round as many would, so that a check on small batches holds for large ones.
    kQualityCheck,
  };

  explicit ThreadMode(Kind kind);
  ThreadMode(const ThreadMode&) = delete;
  ThreadMode& operator=(const ThreadMode&) = delete;
  ~ThreadMode();

  static bool has(Kind kind);

 private:
  unsigned outer_;
};

}  // namespace torchsmash
