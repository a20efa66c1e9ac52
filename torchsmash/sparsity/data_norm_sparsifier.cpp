#include "torchsmash/sparsity/data_norm_sparsifier.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "torchsmash/base/fail.h"
#include "torchsmash/base/text.h"
#include "torchsmash/device/cuda_backend.h"
#include "torchsmash/sparsity/blocks.h"
#include "torchsmash/sparsity/cutoff.h"
#include "torchsmash/weights/format/matrix.h"
#include "torchsmash/weights/packed/cuda_weight.h"

namespace torchsmash {
namespace {

using nlohmann::json;

struct Settings {
  double level = 0;
  BlockShape block = {};
  int64_t zeros = 0;
  Norm norm = Norm::kL1;
  std::optional<int64_t> output_axis;
};

bool is_between(const json& value, int64_t least, int64_t most) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number == std::trunc(number) && number >= static_cast<double>(least) &&
         number <= static_cast<double>(most);
}

Settings parse(const json& config) {
  const std::vector<std::string> keys = {"sparsity_level", "sparse_block_shape", "zeros_per_block",
                                         "norm", "output_axis"};
  for (const auto& [key, value] : config.items()) {
    if (std::ranges::count(keys, key) == 0) fail_unknown("DataNormSparsifier setting", key, keys);
  }
  const auto get = [&](const char* key) { return config.contains(key) ? config[key] : json(); };
  Settings settings;

  const json level = get("sparsity_level");
  if (!level.is_number() || std::isnan(level.get<double>())) {
    fail("sparsity_level must be a number, not {}", level.is_number() ? "NaN" : level.dump());
  }
  settings.level = std::clamp(level.get<double>(), 0.0, 1.0);

  const json block = get("sparse_block_shape");
  if (!block.is_array() || block.size() != 2 || !is_between(block[0], 1, INT32_MAX) ||
      !is_between(block[1], 1, INT32_MAX)) {
    fail("sparse_block_shape must be two positive integers, not {}", block.dump());
  }
  block.get_to(settings.block);

  const int64_t area = settings.block[0] * settings.block[1];
  const json zeros = get("zeros_per_block");
  if (!zeros.is_null() && !is_between(zeros, 0, area)) {
    fail("zeros_per_block must be 0 to {} for blocks of {}, not {}", area,
         fmt::join(settings.block, " x "), zeros.dump());
  }
  settings.zeros = zeros.is_null() ? area : zeros.get<int64_t>();

  const std::string norm =
      get("norm").is_string() ? normalized(get("norm").get<std::string>()) : "";
  if (norm != "l1" && norm != "l2")
    fail(R"(norm must be "L1" or "L2", not {})", get("norm").dump());
  settings.norm = norm == "l1" ? Norm::kL1 : Norm::kL2;

  if (const json axis = get("output_axis"); !axis.is_null()) {
    if (!is_between(axis, 0, 1)) fail("output_axis must be 0 or 1, not {}", axis.dump());
    settings.output_axis = axis.get<int64_t>();
  }
  return settings;
}

json checked_defaults(const DataNormOptions& options) {
  const json defaults = {
      {"sparsity_level", options.sparsity_level},
      {"sparse_block_shape", options.sparse_block_shape},
      {"zeros_per_block", options.zeros_per_block ? json(*options.zeros_per_block) : json()},
      {"norm", options.norm == Norm::kL1 ? "L1" : "L2"}};
  parse(defaults);
  return defaults;
}

at::Tensor keep_of(const at::Tensor& scores, const Settings& settings) {
  const at::Tensor means = block_means(scores, settings.block);
  Cutoff cutoff(settings.level, [&](const Cutoff::Visit& visit) { visit(means); });
  at::Tensor spared = fill_blocks(cutoff.keep(means), settings.block, scores.sizes());
  if (settings.zeros == settings.block[0] * settings.block[1]) return spared;
  const bool is_2of4 =
      settings.block == BlockShape{1, 4} && settings.zeros == 2 && scores.size(1) % 4 == 0;
  if (is_2of4 && scores.is_cuda() && has_cuda_backend()) return spared | prune_2of4(scores).kept;
  return spared | ranks_in_blocks(scores, settings.block).ge(settings.zeros);
}

}  // namespace

DataNormSparsifier::DataNormSparsifier(const DataNormOptions& options, const DataList& data)
    : BaseDataSparsifier(data, checked_defaults(options)) {}

void DataNormSparsifier::check_config(const json& config) const { parse(config); }

void DataNormSparsifier::update_mask(const std::string& name, const at::Tensor& data,
                                     const json& config) {
  if (data.numel() == 0) return;
  const Settings settings = parse(config);
  at::Tensor scores =
      data.to(at::promote_types(data.scalar_type(), at::kFloat)).abs().to(at::kFloat);
  if (scores.isnan().any().item<bool>()) fail("{:?} holds NaN, and cannot be ranked", name);
  if (settings.norm == Norm::kL2) scores.square_();
  if (!settings.output_axis && scores.squeeze().dim() <= 2) scores = scores.squeeze();
  scores = at::atleast_2d(scores);
  const std::vector<int64_t> axes = matrix_axes(scores.dim(), settings.output_axis.value_or(0));
  const at::Tensor keep = keep_of(to_matrix(scores, axes), settings);
  set_mask(name, from_matrix(keep.contiguous(), scores.sizes(), axes).reshape(data.sizes()));
}

}  // namespace torchsmash
