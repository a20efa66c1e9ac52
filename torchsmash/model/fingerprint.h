#pragma once

#include <string>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// Tells whether two runs were given the same things. It guards against mistakes, not against
/// forgery, and holds only between programs with the same standard library.
class Fingerprint {
 public:
  Fingerprint& add_text(std::string_view text);
  /// Its tensors and attachments, and its code if that can be read.
  Fingerprint& add_model(const Model& model);
  /// The number of batches, and at most `most` of them, evenly spread.
  Fingerprint& add_data(const DataModule& data, int64_t most);

  static constexpr size_t kDigits = 16;

  /// In `kDigits` hexadecimal digits.
  std::string text() const;

 private:
  void add_tensor(const at::Tensor& tensor);

  size_t hash_ = 0;
};

/// Of what processes that share data must agree on. A few batches show a mix-up of files.
std::string fingerprint_of(const Model& model, const DataModule& data, std::string_view settings);

}  // namespace torchsmash
