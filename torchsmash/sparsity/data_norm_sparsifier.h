#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "torchsmash/sparsity/data_sparsifier.h"

namespace torchsmash {

enum class Norm { kL1, kL2 };

/// The defaults of a `DataNormSparsifier`. An item's config can override each by its name.
struct DataNormOptions {
  double sparsity_level = 0.5;  ///< The fraction of blocks to prune, clamped to [0, 1].
  std::array<int64_t, 2> sparse_block_shape = {1, 4};
  std::optional<int64_t> zeros_per_block = {};  ///< The default is the whole block.
  Norm norm = Norm::kL1;                        ///< "L1" or "L2" in a config.
};

/// Block magnitude pruning: prunes the blocks with the lowest mean magnitude (L1) or mean square
/// (L2), or the smallest elements in those blocks.
///
/// Blocks tile the data from its first element, ignoring axes of length one. A vector is one row. A
/// module's weight, and any tensor with more than two axes, is treated as a matrix of outputs by
/// inputs.
class DataNormSparsifier : public BaseDataSparsifier {
 public:
  explicit DataNormSparsifier(const DataNormOptions& options = {}, const DataList& data = {});

 protected:
  void update_mask(const std::string& name, const at::Tensor& data,
                   const nlohmann::json& config) override;
  void check_config(const nlohmann::json& config) const override;
};

}  // namespace torchsmash
