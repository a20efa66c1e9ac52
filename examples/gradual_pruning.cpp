// Usage: gradual_pruning [FOLDER [OUTPUT]]
// Trains a small CNN on Fashion-MNIST. One copy then trains on as it is, and another for as long
// while it is pruned to 90%. Without a folder, it downloads the data (Xiao, Rasul and Vollgraf
// 2017, MIT licence).
#include <fmt/format.h>
#include <torch/nn.h>
#include <torch/optim/adamw.h>

#include <iostream>

#include "torchsmash/hub.h"

namespace {

namespace nn = torch::nn;

constexpr int64_t kBatch = 128;
constexpr int64_t kEpochs = 3;
constexpr int64_t kBatchesBetweenMasks = 20;

/// Whole sets, each of which is one batch.
struct Pictures {
  explicit Pictures(const std::vector<torchsmash::DataModule>& sets) {
    std::vector<torch::Tensor> all_images;
    std::vector<torch::Tensor> all_labels;
    for (const torchsmash::DataModule& set : sets) {
      const torchsmash::Batch batch = set.batch(0);
      all_images.push_back(batch.inputs[0]);
      all_labels.push_back(batch.labels);
    }
    images = torch::cat(all_images) - 0.3;
    labels = torch::cat(all_labels);
  }

  torch::Tensor images;
  torch::Tensor labels;
};

nn::Sequential make_net() {
  nn::Sequential net(nn::Conv2d(1, 16, 3), nn::MaxPool2d(2), nn::ReLU(), nn::Conv2d(16, 32, 3),
                     nn::MaxPool2d(2), nn::ReLU(), nn::Flatten(), nn::Linear(32 * 5 * 5, 256),
                     nn::ReLU(), nn::Linear(256, 10));
  return net;
}

int64_t steps_for(const Pictures& data) {
  return kEpochs * ((data.labels.size(0) + kBatch - 1) / kBatch);
}

/// An ordinary training loop, whose rate falls to zero. `before_step` gets each step's number.
void train(nn::Sequential& net, const Pictures& data,
           const std::function<void(int64_t)>& before_step = {}) {
  constexpr double kRate = 3e-3;
  torch::optim::AdamW optimizer(net->parameters());
  int64_t step = 0;
  for (int64_t epoch = 0; epoch < kEpochs; ++epoch) {
    for (const torch::Tensor& batch : torch::randperm(data.labels.size(0)).split(kBatch)) {
      if (before_step) before_step(step);
      const double done = static_cast<double>(step++) / static_cast<double>(steps_for(data));
      optimizer.param_groups()[0].options().set_lr(kRate * (1 - done));
      optimizer.zero_grad();
      const torch::Tensor scores = net->forward(data.images.index_select(0, batch));
      nn::functional::cross_entropy(scores, data.labels.index_select(0, batch)).backward();
      optimizer.step();
    }
  }
}

void train_and_prune(nn::Sequential& net, const Pictures& data) {
  torchsmash::DataNormSparsifier sparsifier(
      {.sparsity_level = 0.912, .sparse_block_shape = {1, 1}});
  sparsifier.add_module(*net);
  // The small layers lose less, since each of their weights counts for more.
  sparsifier.config("0.weight")["sparsity_level"] = 0.25;
  sparsifier.config("3.weight")["sparsity_level"] = 0.75;
  sparsifier.config("9.weight")["sparsity_level"] = 0.5;
  const int64_t updates = std::max<int64_t>(1, steps_for(data) / 2 / kBatchesBetweenMasks);
  torchsmash::CubicDataScheduler scheduler(sparsifier, {.steps = updates});
  train(net, data, [&](int64_t step) {
    if (step % kBatchesBetweenMasks != 0 || scheduler.last_epoch() == updates) return;
    scheduler.step();
    sparsifier.step();
  });
  sparsifier.squash_mask();
}

double percent_of_zeros(const nn::Sequential& net) {
  const torch::Tensor all = nn::utils::parameters_to_vector(net->parameters());
  return 100 * all.eq(0).to(torch::kFloat).mean().item<double>();
}

void show(const std::string& title, nn::Sequential& net, const Pictures& data) {
  const torch::NoGradGuard no_grad;
  const torch::Tensor hits = net->forward(data.images).argmax(1).eq(data.labels);
  std::cout << fmt::format("{:<22}{:6.2f}% accuracy {:8} bytes\n", title,
                           100 * hits.to(torch::kFloat).mean().item<double>(),
                           torchsmash::Model(*net).disk_bytes())
            << std::flush;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto data =
      torchsmash::hub::load_data(argc > 1 ? argv[1] : "FashionMNIST", {.batch_size = 60000});
  const std::filesystem::path output = argc > 2 ? argv[2] : "pruned.safetensors";
  const Pictures training({data.train(), data.validation()});
  const Pictures test({data.test()});
  torch::manual_seed(0);
  nn::Sequential dense = make_net();
  train(dense, training);
  nn::Sequential pruned(std::dynamic_pointer_cast<nn::SequentialImpl>(dense->clone()));

  train(dense, training);
  show("Dense", dense, test);

  train_and_prune(pruned, training);
  torchsmash::save(pruned, output);
  nn::Sequential loaded = make_net();
  torchsmash::load(loaded, output);
  show(fmt::format("{:.2f}% pruned", percent_of_zeros(loaded)), loaded, test);

  torchsmash::smash(loaded, torchsmash::SmashConfig().add(torchsmash::Rtn{.bits = 8}));
  show("Pruned, at 8 bits", loaded, test);
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
