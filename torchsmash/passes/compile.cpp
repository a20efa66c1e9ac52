#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/base/fail.h"
#include "torchsmash/model/backend.h"
#include "torchsmash/model/inference.h"

namespace torchsmash {
namespace {

Model compile_graph(const Model& copy, const Compile& options) {
  if (options.cuda_graph && !device_of(copy).is_cuda())
    fail("compile:cuda_graph=true needs the model on a GPU, and it is on {}",
         device_of(copy).str());
  return copy.backend().compiled();
}

void serve_compiled(Model& model, const Compile& options) {
  model.use_cuda_graphs(options.cuda_graph);
}

}  // namespace

void Compile::declare(OptionList& list) {
  list.add("cuda_graph", cuda_graph, "the returned model replays a CUDA graph for each shape");
}

Algorithm compile_algorithm() {
  return {
      .name = Compile::kName,
      .summary = "Folds batch norms into their layers, and freezes TorchScript.",
      .options = options_of<Compile>(),
      .takes_target_modules = false,
      .pass = Pass{.phase = Phase::kRewrite, .rewrite = compile_graph, .serve = serve_compiled}};
}

}  // namespace torchsmash
