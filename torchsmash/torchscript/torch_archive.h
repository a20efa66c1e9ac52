// The zip archives that PyTorch writes, which share extensions but not contents.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "torchsmash/base/attachments.h"
#include "torchsmash/io/safetensors.h"

namespace torchsmash {

/// The extra file that holds a model's attachments.
inline constexpr const char* kAttachmentsFile = "torchsmash.json";

/// The extra file that marks the result of `export_float`.
inline constexpr const char* kExportMark = "torchsmash-export";

/// The advice for a `.pt2` file of an old layout.
inline constexpr const char* kSaveProgramAgain =
    "load it with torch.export.load, and save it again with PyTorch 2.9 or later";

/// These convert between attachments and the text of their extra file.
Attachments parse_attachments(std::string_view text);
std::string attachments_text(const Attachments& attachments);

/// Returns the callback of a zip writer, which keeps the first error of `take` in `failure`. The
/// writer writes again in its destructor, where an exception would end the process.
std::function<size_t(const void*, size_t)> guarded_sink(
    std::function<void(std::span<const std::byte>)> take, std::exception_ptr& failure);

/// The kinds of file that hold a model's code.
enum class CodeKind { kProgram, kTorchScript };

/// Returns nothing for any other path. The content decides, not the extension.
std::optional<CodeKind> code_in(const std::filesystem::path& path);

/// Throws unless the file is of that kind, and says what it is instead.
void expect_code(const std::filesystem::path& path, CodeKind wanted);

/// Opens the tensors of a safetensors file, of a state dict from Python's `torch.save`, or of a
/// module from C++'s `torch::save`. For any other file it throws, and says what that is.
/// `if_code` ends the message for a file that holds code.
SafetensorsReader open_tensors(const std::filesystem::path& path,
                               std::string_view if_code = "not a checkpoint");

}  // namespace torchsmash
