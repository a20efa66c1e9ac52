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

    /// With `kPerToken`, few tokens round as many would. A check on small batches then holds for
    /// large ones.
    kManyTokens,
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
