#include "torchsmash/smash/sparse_quantize.h"

#include <algorithm>
#include <map>

#include "torchsmash/base/fail.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/working_copy.h"
#include "torchsmash/pipeline/pending_model.h"
#include "torchsmash/pipeline/weight_report.h"
#include "torchsmash/weights/dispatch/virtual_weight.h"
#include "torchsmash/weights/format/bitmask.h"
#include "torchsmash/weights/format/quantize.h"

namespace torchsmash {
namespace {

namespace nn = torch::nn;

bool is_embedding(const nn::Module& module) {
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

/// Returns the matrices of a model with a graph that are used only as embeddings.
std::vector<size_t> graph_embeddings(const SparseQuantizeOptions& options, PendingModel& pending) {
  if (!options.select_embeddings.empty())
    fail("select_embeddings takes the embeddings of a module tree, not of a graph");
  std::vector<size_t> embeddings;
  for (size_t i = 0; i < pending.layers.size(); ++i) {
    if (!pending.is_open(i)) continue;
    const Usage& usage = pending.layers[i].usage;
    if (usage.is_embedding() && usage.fusable) embeddings.push_back(i);
    pending.report.weights[i].skipped = "not an embedding table alone";
  }
  if (embeddings.empty()) fail("the model has no uncompressed embedding that it only looks up");
  return embeddings;
}

/// The indices of the embeddings to compress. The report gets the reason for each other weight.
std::vector<size_t> choose_embeddings(const Model& model, const SparseQuantizeOptions& options,
                                      PendingModel& pending) {
  if (model.backend().has_graph()) return graph_embeddings(options, pending);
  const auto owners = owners_of(model, pending.layers);
  std::vector<bool> selected(owners.size());
  for (const std::shared_ptr<nn::Module>& embedding : options.select_embeddings) {
    if (embedding == nullptr || !is_embedding(*embedding)) {
      fail("select_embeddings takes Embedding and EmbeddingBag, not {}",
           embedding == nullptr ? "null" : embedding->name());
    }
    const auto found = std::ranges::find_if(
        owners, [&](const auto& all) { return std::ranges::count(all, embedding.get()) > 0; });
    if (found == owners.end())
      fail("select_embeddings has an embedding that is not part of the model");
    selected[found - owners.begin()] = true;
  }
  std::vector<size_t> embeddings;
  std::string obstacle = "the model has no Embedding or EmbeddingBag";
  for (size_t i = 0; i < owners.size(); ++i) {
    std::string& skipped = pending.report.weights[i].skipped;
    const auto count = std::ranges::count_if(
        owners[i], [](const nn::Module* owner) { return is_embedding(*owner); });
    if (count == 0 || !(selected[i] || options.select_embeddings.empty())) {
      if (pending.is_open(i))
        skipped = count == 0 ? "not an embedding table" : "not in select_embeddings";
    } else if (pending.is_open(i) && count == std::ssize(owners[i])) {
      embeddings.push_back(i);
    } else {
      if (pending.is_open(i)) skipped = "tied to a layer that is not a table";
      obstacle = fmt::format("'{}' cannot be compressed: {}", pending.layers[i].name(),
                             skipped.empty() ? "packed already" : skipped);
      if (selected[i]) fail("{}", obstacle);
    }
  }
  if (embeddings.empty()) fail("{}", obstacle);
  return embeddings;
}

CompressedWeight with_pattern(const CompressedWeight& weight, const at::Tensor& kept) {
  return encode(weight, kept, smallest_encoding(weight, kept, Zeros::kPruned));
}

}  // namespace

SmashReport post_training_sparse_quantize(const Model& model, BaseDataSparsifier& sparsifier,
                                          const SparseQuantizeOptions& options) {
  if (options.bits != 8 && options.bits != 4) fail("rows have 8 or 4 bits, not {}", options.bits);
  const at::NoGradGuard no_grad;
  const WorkingCopy working(model);
  PendingModel pending(working.model(), find_layers(working.model()));
  const std::vector<size_t> embeddings = choose_embeddings(model, options, pending);
  for (const size_t i : embeddings) check_layer(pending.layers[i], /*is_compressed=*/true);
  for (const SparsifierState::Item& item : sparsifier.state_dict().items) {
    const auto is_named = [&](size_t i) { return pending.layers[i].name() == item.name; };
    if (std::ranges::none_of(embeddings, is_named) || item.in_module) {
      fail(
          "the sparsifier has the item {:?}; pass a new one, with no items but embeddings from "
          "add_data, named as in '{}'",
          item.name, pending.layers[embeddings[0]].name());
    }
  }
  const auto values_of = [&](size_t i) { return dense(pending.layers[i].tensor()).detach(); };
  for (const size_t i : embeddings) {
    sparsifier.add_data(pending.layers[i].name(),
                        options.sparsify_first
                            ? values_of(i)
                            : quantize_rows_min_max(values_of(i), options.bits).dequantize());
  }
  sparsifier.step();

  for (const size_t i : embeddings) {
    WeightReport& weight = pending.report.weights[i];
    const at::Tensor values = values_of(i);
    const at::Tensor keep = sparsifier.get_mask(weight.name) & values.ne(0);
    const at::Tensor kept = to_bitmask(keep);
    const at::Tensor pruned = at::where(keep, values, 0);
    const CompressedWeight quantized = with_pattern(
        quantize_rows_min_max(options.sparsify_first ? pruned : values, options.bits), kept);
    const bool gains = quantized.bytes() < weight.original_bytes;
    const CompressedWeight result = gains ? quantized : with_pattern(float_weight(pruned), kept);
    pending.packed[i] = std::make_shared<const PackedWeight>(result);
    weight.algorithm = "post_training_sparse_quantize";
    weight.skipped.clear();
    weight.remark =
        gains ? "" : "only pruned, since its rows are too short to pay for their scales";
    weight.zeros = values.numel() - count_bits(kept, values.size(1));
    describe(result, weight);
  }
  // Otherwise the sparsifier would keep the float embeddings in memory.
  for (const size_t i : embeddings) sparsifier.remove_data(pending.layers[i].name());
  pending.commit();
  working.commit();
  return pending.report;
}

}  // namespace torchsmash
