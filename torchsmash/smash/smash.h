#pragma once

#include <filesystem>

#include "torchsmash/base/progress.h"
#include "torchsmash/config/config.h"
#include "torchsmash/config/report.h"
#include "torchsmash/model/model.h"
#include "torchsmash/torchscript/flavor.h"

namespace torchsmash {

class SmashedModel;

/// Compresses the model's weights in place, so that its own `forward` runs on them. If it throws,
/// the model is unchanged. With no algorithm in `config`, it uses `rtn` at 8 bits, or with data
/// `hadamard` and `gptq` at 5 bits.
SmashedModel smash(const Model& model, const SmashConfig& config = {},
                   const ProgressCallback& progress = {});

/// Returns the report that `smash` would give, without changing the model.
SmashReport preview(const Model& model, const SmashConfig& config = {},
                    const ProgressCallback& progress = {});

/// Returns the memory and compute that the model needs as it is, for a sample of the data's first
/// batch or of its example inputs.
Utilization utilization(const Model& model, const DataModule& data = {});

/// Returns the memory and compute that the model would need after `smash` with `config`, which may
/// hold a mixed-precision plan. The model is not changed.
Utilization utilization(const Model& model, const SmashConfig& config,
                        const ProgressCallback& progress = {});

/// The module that was passed to `smash`, with a record of what was done to it.
class SmashedModel : public Model {
 public:
  /// Returns the config as it was run, which has the default algorithms if none was named.
  const SmashConfig& config() const { return config_; }

  /// Returns the report, with the counts of calls so far.
  SmashReport report() const;

  /// Writes one file with the weights, the config, the per-weight records and the attachments:
  /// a `.pt2` for a program, TorchScript of the given flavor for TorchScript, and safetensors for a
  /// module tree.
  void save(const std::filesystem::path& path, Flavor flavor = Flavor::kPortable) const;

 private:
  friend SmashedModel smash(const Model&, const SmashConfig&, const ProgressCallback&);
  SmashedModel(const Model& model, SmashConfig config, SmashReport report);

  SmashConfig config_;
  SmashReport report_;
};

}  // namespace torchsmash
