#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

/// Preprocesses a batch of raw data, such as pixels or audio samples, into a model's inputs.
class Processor {
 public:
  virtual ~Processor() = default;

  virtual std::vector<at::Tensor> process(const std::vector<at::Tensor>& raw) const = 0;

  /// Returns the files that a saved model needs to rebuild this processor.
  virtual Attachments attachments() const { return {}; }
};

}  // namespace torchsmash
