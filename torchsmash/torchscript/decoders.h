// Between a module on packed weights and the form in which a TorchScript file holds it.
//
// An attribute with compressed weights gets a method that returns it decoded, and graphs call that
// in place of reading it. docs/file-format.md has the names.
#pragma once

#include "torchsmash/torchscript/graphs.h"
#include "torchsmash/torchscript/torchscript.h"

namespace torchsmash {

/// A copy of `root` that holds only what can be pickled.
jit::Module with_decoders(const jit::Module& root, Flavor flavor);

/// The inverse, in place, for a module that has just been loaded. Returns whether it had any.
bool remove_decoders(const jit::Module& root);

}  // namespace torchsmash
