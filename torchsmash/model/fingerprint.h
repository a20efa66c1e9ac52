#pragma once

#include <string>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"

namespace torchsmash {

/// A hash that tells whether two runs were given the same inputs. It guards against mistakes, not
/// against forgery, and is comparable only between programs with the same standard library.
class Fingerprint {
 public:
  Fingerprint& add_text(std::string_view text);
  /// Adds the model's tensors and attachments, and its code if that can be read.
  Fingerprint& add_model(const Model& model);
  /// Adds the number of batches, and at most `most` evenly spaced batches.
  Fingerprint& add_data(const DataModule& data, int64_t most);

  static constexpr size_t kDigits = 16;

  /// Returns the hash as `kDigits` hexadecimal digits.
  std::string text() const;

 private:
  void add_tensor(const at::Tensor& tensor);

  size_t hash_ = 0;
};

/// Hashes what data-parallel processes must agree on. A few batches suffice to detect a mix-up of
/// files.
std::string fingerprint_of(const Model& model, const DataModule& data, std::string_view settings);

}  // namespace torchsmash
