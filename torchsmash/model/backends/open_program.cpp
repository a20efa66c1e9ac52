// Tells the kinds of model file apart.
#include "torchsmash/model/backend.h"
#include "torchsmash/torchscript/torch_archive.h"

namespace torchsmash {

std::optional<Model> open_program(const std::filesystem::path& path, const std::string& method,
                                  c10::Device device) {
  const std::optional<CodeKind> kind = code_in(path);
  if (!kind) return std::nullopt;
  return (kind == CodeKind::kProgram ? Model::from_program : Model::from_torchscript)(path, method,
                                                                                      device);
}

}  // namespace torchsmash
