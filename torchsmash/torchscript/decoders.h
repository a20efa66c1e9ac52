// Converts between a module with packed weights and its serialized form in a TorchScript file.
//
// An attribute with compressed weights gets a method that returns it decoded, and graphs call that
// in place of reading it. docs/file-format.md has the names.
#pragma once

#include "torchsmash/torchscript/graphs.h"
#include "torchsmash/torchscript/torchscript.h"

namespace torchsmash {

/// Returns a copy of `root` that holds only what can be pickled.
jit::Module with_decoders(const jit::Module& root, Flavor flavor);

/// Undoes `with_decoders` in place, on a module that has just been loaded. Returns whether it had
/// any decoders.
bool remove_decoders(const jit::Module& root);

}  // namespace torchsmash
