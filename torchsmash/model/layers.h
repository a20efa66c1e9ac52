#pragma once

#include <string>
#include <vector>

#include "torchsmash/data/data_module.h"
#include "torchsmash/model/model.h"
#include "torchsmash/model/role.h"
#include "torchsmash/runtime/module_tensors.h"

namespace torchsmash {

/// What a tensor is used for.
struct Usage {
  Role role = Role::kOther;
  int64_t output_axis = 0;
  bool fusable = true;  ///< Whether a kernel will take it once it is packed.
  std::string remark;   ///< For `kOther`, why it cannot be compressed; else what is in doubt.
};

struct Layer : ModuleTensor {
  Usage usage;
};

/// Every parameter and buffer. Usage comes from watching the model on the first batches of `data`,
/// or else on its example inputs. For a weight that no call used as a layer, it comes from the
/// module's type.
std::vector<Layer> find_layers(const Model& model, const DataModule& data = {});

}  // namespace torchsmash
