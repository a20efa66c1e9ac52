// Converts between the stored form of a weight and the layout of the CPU kernels.
#pragma once

#include "kernels/cpu/panels.h"
#include "torchsmash/weights/format/compressed_weight.h"
#include "torchsmash/weights/format/sparse_encoding.h"

namespace torchsmash {

/// Chooses the kernel layout. Unless they are 2:4, pruned codes become the code of zero, so that
/// the dense kernels run them. Only other floats, and codes with no level for zero, keep a mask.
kernels::PanelLayout layout_of(const CompressedWeight& weight);

/// Fills the zeroed memory of `panels`, whose layout is that of the valid `weight`.
void to_panels(const CompressedWeight& weight, const kernels::Panels& panels);

/// Undoes `to_panels`. `weight` supplies everything but the tensors and the group size.
CompressedWeight from_panels(const kernels::Panels& panels, CompressedWeight weight,
                             const Encoding& encoding);

}  // namespace torchsmash
