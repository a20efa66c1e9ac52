#include "torchsmash/model/fingerprint.h"

#include <c10/util/hash.h>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"

namespace torchsmash {

Fingerprint& Fingerprint::add_text(std::string_view text) {
  hash_ = c10::hash_combine(hash_, std::hash<std::string_view>()(text));
  return *this;
}

void Fingerprint::add_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  add_text(fmt::format("{} {}", c10::toString(tensor.scalar_type()), tensor.sizes().vec()));
  if (tensor.layout() != at::kStrided || tensor.is_meta()) return;
  const at::Tensor values = dense(tensor).cpu().contiguous();
  add_text({static_cast<const char*>(values.const_data_ptr()), values.nbytes()});
}

Fingerprint& Fingerprint::add_model(const Model& model) {
  const at::NoGradGuard no_grad;
  for (const ModuleTensor& entry : tensors_of(model))
    add_text(entry.name()).add_tensor(entry.tensor());
  for (const auto& [name, text] : model.attachments()) add_text(name).add_text(text);
  for (const std::string& text : model.backend().code()) add_text(text);
  return add_text(model.method());
}

Fingerprint& Fingerprint::add_data(const DataModule& data, int64_t most) {
  const DataModule some = data.spread(most);
  for (int64_t i = 0; i < some.size(); ++i) {
    const Batch batch = some.batch(i);
    for (const at::Tensor& input : batch.inputs) add_tensor(input);
    add_tensor(batch.labels);
  }
  return add_text(std::to_string(data.size()));
}

std::string Fingerprint::text() const { return fmt::format("{:0{}x}", hash_, kDigits); }

std::string fingerprint_of(const Model& model, const DataModule& data, std::string_view settings) {
  constexpr int64_t kBatches = 8;
  Fingerprint given;
  given.add_model(model).add_data(data, kBatches).add_text(settings);
  // A text has a hash of all its tokens.
  return given.add_text(shown(data.protocol().value("data_hash", nlohmann::json()))).text();
}

}  // namespace torchsmash
