#include "torchsmash/passes/mixed_precision/costs.h"

#include "torchsmash/config/report_text.h"
#include "torchsmash/weights/dispatch/tensor_internals.h"

namespace torchsmash {
namespace {

const PackedWeight* packed_of(const PendingModel& pending, size_t layer) {
  if (pending.packed[layer] != nullptr) return pending.packed[layer].get();
  const Source* source = source_of(pending.layers[layer].tensor());
  return source == nullptr ? nullptr : source->packed.get();
}

int own_bits(const Layer& layer) { return 8 * static_cast<int>(layer.tensor().element_size()); }

}  // namespace

int usual_input_bits(const PendingModel& pending, size_t layer) {
  const PackedWeight* packed = packed_of(pending, layer);
  const bool is_dynamic_int8 = packed != nullptr && packed->quantizes_inputs() &&
                               pending.report.weights[layer].kernel != kDenseKernel;
  return is_dynamic_int8 ? 8 : own_bits(pending.layers[layer]);
}

Cost cost_of(const PendingModel& pending, size_t layer, const CallTrace& trace) {
  const WeightReport& weight = pending.report.weights[layer];
  const PackedWeight* packed = packed_of(pending, layer);
  const int static_bits = packed == nullptr ? 0 : packed->transform().range.bits;
  const int weight_bits = packed == nullptr ? own_bits(pending.layers[layer]) : packed->bits();
  return {.bytes = static_cast<double>(weight.bytes),
          .bops = trace.macs[layer] * (1 - weight.sparsity()) * weight_bits *
                  (static_bits != 0 ? static_bits : usual_input_bits(pending, layer)),
          .input_bits = static_bits};
}

Problem problem_of(const PendingModel& pending, const CallTrace& trace) {
  constexpr double kFloatBits = 32;
  Problem problem{.activations = trace.activations};
  problem.is_searched.resize(pending.layers.size());
  double other_macs = trace.all_macs;
  for (size_t i = 0; i < pending.layers.size(); ++i) {
    problem.names.push_back(pending.layers[i].name());
    problem.layers.push_back({cost_of(pending, i, trace)});
    other_macs -= trace.macs[i];
  }
  problem.rest.bops = std::max(0.0, other_macs) * kFloatBits * kFloatBits;
  return problem;
}

}  // namespace torchsmash
