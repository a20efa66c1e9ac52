#include "torchsmash/runtime/batcher.h"
#include "torchsmash/algorithms/common/algorithm.h"
#include "torchsmash/algorithms/common/options.h"
#include "torchsmash/runtime/merged_call.h"

namespace torchsmash {
namespace {

void serve_batches(Model& model, OptionValues options) {
  nlohmann::json saved = options.json;
  saved.erase("target_modules");
  model.attach(kBatcherAttachment, saved.dump());
  model.use_batcher(BatcherOptions::saved_in(model.attachments()));
}

}  // namespace

void Batching::declare(OptionList& list) {
  const BatcherOptions usual;
  list.add("max_batch", max_batch, usual.max_batch, "samples in a batch", {1});
  list.add("max_wait", max_wait, usual.max_wait, "milliseconds for which a call waits for others",
           {0, kLongestWait});
  list.add("pad", pad, "merges inputs of different lengths too; the model must mask zeros");
}

Algorithm batcher_algorithm() {
  return {.name = Batching::kName,
          .summary = "Dynamic batching: merges the calls of many threads.",
          .options = options_of<Batching>(),
          .takes_target_modules = false,
          .pass = Pass{.phase = Phase::kServe, .saves_only_time = true, .serve = serve_batches}};
}

}  // namespace torchsmash
