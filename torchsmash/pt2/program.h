#pragma once

#include <ATen/core/ivalue.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "torchsmash/base/attachments.h"

namespace torchsmash {

namespace pt2 {
struct Archive;
}

/// A `torch.export` program, which runs on LibTorch alone. Copies share its tensors, and any number
/// of threads may call it. It follows the caller's gradient mode, as a module does.
class Program {
 public:
  using NamedInputs = std::unordered_map<std::string, c10::IValue>;

  /// Takes the arguments of the exported `forward`, by position or by name. Those that are no
  /// tensors and that the export fixed may be left out. Outputs are nested as in Python, and a
  /// class such as transformers' `ModelOutput` becomes a dict. Throws `Error` for inputs that the
  /// export does not cover.
  c10::IValue forward(const std::vector<c10::IValue>& inputs, const NamedInputs& named = {}) const;

  /// Returns the arguments' names. A nested one has a name for each leaf, such as "batch.ids".
  std::vector<std::string> input_names() const;

  /// Returns the parameters, buffers and constants by the module's own names.
  std::map<std::string, at::Tensor> tensors() const;

  /// Returns the names of all programs in the archive.
  std::vector<std::string> methods() const;

  /// Returns another program of the archive. Equal weights of the same name are shared.
  Program method(const std::string& name) const;

  /// Returns the archive's `extra_files`.
  std::map<std::string, std::string> extra_files() const;
  const Attachments& attachments() const;

  /// For a program from `step_cache`: call this between samples.
  void reset_step_cache() const;

  /// For a program from `step_cache`: an interval of 1 turns the cache off.
  void set_step_cache_interval(int64_t interval) const;

  /// Writes the whole archive, with the tensors as they are now. An existing file is replaced only
  /// on success.
  void save(const std::filesystem::path& path) const;

 private:
  friend class ProgramBackend;
  friend Program load_program(const std::filesystem::path&, const std::string&, c10::Device);

  Program(std::shared_ptr<pt2::Archive> archive, std::string method)
      : archive_(std::move(archive)), method_(std::move(method)) {}

  std::shared_ptr<pt2::Archive> archive_;
  std::string method_;
};

/// Opens a `.pt2` file from `torch.export.save` or from torchsmash, with its compressed weights
/// packed. `method` picks one of several programs. Wherever the program names a device, it gets
/// `device`.
Program load_program(const std::filesystem::path& path, const std::string& method = "",
                     c10::Device device = c10::kCPU);

}  // namespace torchsmash
