#include "torchsmash/smash/sparse_quantize.h"

#include <algorithm>
#include <map>

#include "torchsmash/fail.h"
#include "torchsmash/model/draft.h"
#include "torchsmash/smash/plan.h"
#include "torchsmash/smash/staged.h"
#include "torchsmash/weights/bitmask.h"
#include "torchsmash/weights/rounding.h"
#include "torchsmash/weights/tensor_internals.h"
#include "torchsmash/weights/virtual_weight.h"

namespace torchsmash {
namespace {

namespace nn = torch::nn;

bool is_table(const nn::Module& module) {
  return module.as<nn::Embedding>() != nullptr || module.as<nn::EmbeddingBag>() != nullptr;
}

/// The modules that hold each layer.
std::vector<std::vector<const nn::Module*>> owners_of(const Model& model,
                                                      const std::vector<Layer>& layers) {
  std::map<std::string, const nn::Module*> by_prefix;
  for_each_module(model.module(), [&](const std::string& prefix, const nn::Module& module) {
    by_prefix[prefix] = &module;
  });
  std::vector<std::vector<const nn::Module*>> owners(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    for (const std::string& name : layers[i].names)
      owners[i].push_back(by_prefix.at(name.substr(0, name.rfind('.') + 1)));
  }
  return owners;
}

/// In TorchScript, the matrices that are only looked up.
std::vector<size_t> script_tables(const SparseQuantizeOptions& options, Staged& staged) {
  if (!options.select_embeddings.empty())
    fail("select_embeddings takes the tables of a module tree, not of TorchScript");
  std::vector<size_t> tables;
  for (size_t i = 0; i < staged.layers.size(); ++i) {
    if (!staged.is_open(i)) continue;
    const Usage& usage = staged.layers[i].usage;
    if (usage.is_table() && usage.fusable) tables.push_back(i);
    staged.report.weights[i].skipped = "not an embedding table alone";
  }
  if (tables.empty()) fail("the model has no uncompressed table that it only looks up");
  return tables;
}

/// The indices of the tables to compress. The report gets the reason for each other weight.
std::vector<size_t> choose_tables(const Model& model, const SparseQuantizeOptions& options,
                                  Staged& staged) {
  if (model.is_script()) return script_tables(options, staged);
  const auto owners = owners_of(model, staged.layers);
  std::vector<bool> selected(owners.size());
  for (const std::shared_ptr<nn::Module>& table : options.select_embeddings) {
    if (table == nullptr || !is_table(*table)) {
      fail("select_embeddings takes Embedding and EmbeddingBag, not {}",
           table == nullptr ? "null" : table->name());
    }
    const auto found = std::ranges::find_if(
        owners, [&](const auto& all) { return std::ranges::count(all, table.get()) > 0; });
    if (found == owners.end()) fail("select_embeddings has a table that is not part of the model");
    selected[found - owners.begin()] = true;
  }
  std::vector<size_t> tables;
  std::string obstacle = "the model has no Embedding or EmbeddingBag";
  for (size_t i = 0; i < owners.size(); ++i) {
    std::string& skipped = staged.report.weights[i].skipped;
    const auto count =
        std::ranges::count_if(owners[i], [](const nn::Module* owner) { return is_table(*owner); });
    if (count == 0 || !(selected[i] || options.select_embeddings.empty())) {
      if (staged.is_open(i))
        skipped = count == 0 ? "not an embedding table" : "not in select_embeddings";
    } else if (staged.is_open(i) && count == std::ssize(owners[i])) {
      tables.push_back(i);
    } else {
      if (staged.is_open(i)) skipped = "tied to a layer that is not a table";
      obstacle = fmt::format("'{}' cannot be compressed: {}", staged.layers[i].name(),
                             skipped.empty() ? "packed already" : skipped);
      if (selected[i]) fail("{}", obstacle);
    }
  }
  if (tables.empty()) fail("{}", obstacle);
  return tables;
}

CompressedWeight with_pattern(const CompressedWeight& weight, const at::Tensor& kept) {
  return encode(weight, kept, smallest_encoding(weight, kept, Zeros::kPruned));
}

}  // namespace

SmashReport post_training_sparse_quantize(const Model& model, BaseDataSparsifier& sparsifier,
                                          const SparseQuantizeOptions& options) {
  if (options.bits != 8 && options.bits != 4) fail("rows have 8 or 4 bits, not {}", options.bits);
  const at::NoGradGuard no_grad;
  const Draft draft(model);
  Staged staged(draft.model(), find_layers(draft.model()));
  const std::vector<size_t> tables = choose_tables(model, options, staged);
  for (const size_t i : tables) check_layer(staged.layers[i], /*is_compressed=*/true);
  for (const SparsifierState::Item& item : sparsifier.state_dict().items) {
    const auto is_named = [&](size_t i) { return staged.layers[i].name() == item.name; };
    if (std::ranges::none_of(tables, is_named) || item.in_module) {
      fail(
          "the sparsifier has the item {:?}; pass a new one, with no items but tables from "
          "add_data, named as in '{}'",
          item.name, staged.layers[tables[0]].name());
    }
  }
  const auto values_of = [&](size_t i) { return dense(staged.layers[i].tensor()).detach(); };
  for (const size_t i : tables) {
    sparsifier.add_data(staged.layers[i].name(),
                        options.sparsify_first
                            ? values_of(i)
                            : round_between_extremes(values_of(i), options.bits).dequantize());
  }
  sparsifier.step();

  for (const size_t i : tables) {
    WeightReport& weight = staged.report.weights[i];
    const at::Tensor values = values_of(i);
    const at::Tensor keep = sparsifier.get_mask(weight.name) & values.ne(0);
    const at::Tensor kept = to_bitmask(keep);
    const at::Tensor pruned = at::where(keep, values, 0);
    const CompressedWeight rounded = with_pattern(
        round_between_extremes(options.sparsify_first ? pruned : values, options.bits), kept);
    const bool gains = rounded.bytes() < weight.original_bytes;
    const CompressedWeight result = gains ? rounded : with_pattern(float_weight(pruned), kept);
    staged.packed[i] = std::make_shared<const PackedWeight>(result);
    weight.algorithm = "post_training_sparse_quantize";
    weight.skipped.clear();
    weight.remark =
        gains ? "" : "only pruned, since its rows are too short to pay for their scales";
    weight.zeros = values.numel() - count_bits(kept, values.size(1));
    describe(result, weight);
  }
  // Otherwise the sparsifier would keep the float tables in memory.
  for (const size_t i : tables) sparsifier.remove_data(staged.layers[i].name());
  staged.commit();
  draft.commit();
  return staged.report;
}

}  // namespace torchsmash
