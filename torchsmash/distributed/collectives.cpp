#include "torchsmash/distributed/collectives.h"

#include <ATen/ATen.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "torchsmash/base/fail.h"
#include "torchsmash/io/safetensors.h"

namespace torchsmash {
namespace {

/// `start` begins an exchange, and returns its `c10d::Work`.
template <typename Start>
void exchange(const Processes& processes, const Start& start) {
  try {
    start()->wait();
  } catch (const std::exception& error) {
    // Gloo starts with a place in its source, and ends with general advice.
    std::string_view cause = first_line(error);
    if (cause.starts_with('[')) cause.remove_prefix(cause.find(' ') + 1);
    fail_system("process {} of {} lost another process, whose own output may say why: {}",
                processes.rank(), processes.size(), cause.substr(0, cause.find(". ")));
  }
}

}  // namespace

Collectives::Share Collectives::share_of(int64_t batches) const {
  const int64_t rank = processes_.rank();
  const int64_t size = processes_.size();
  if (!is_alone() && batches < size)
    fail("{} processes need as many batches of data, and there are only {}", size, batches);
  const int64_t first = rank * batches / size;
  return {first, (rank + 1) * batches / size - first};
}

void Collectives::for_own_batches(int64_t batches, const std::function<void(int64_t)>& visit,
                                  std::string_view stage, const ProgressCallback& progress) const {
  const Share share = share_of(batches);
  for (int64_t round = 0, done = 0; done < batches; ++round) {
    if (progress) progress({stage, done, batches});
    if (round < share.count) visit(share.first + round);
    done += sum(round < share.count ? 1 : 0);
  }
  if (progress) progress({stage, batches, batches});
}

at::Tensor Collectives::reduce(const at::Tensor& own, Reduction reduction) const {
  if (is_alone()) return own;
  std::vector<at::Tensor> tensors = {own.to(processes_.device_).contiguous()};
  c10d::AllreduceOptions options;
  options.reduceOp = reduction == Reduction::kSum ? c10d::ReduceOp::SUM : c10d::ReduceOp::MAX;
  exchange(processes_, [&] { return processes_.backend_->allreduce(tensors, options); });
  return tensors[0];
}

int64_t Collectives::reduce(int64_t own, Reduction reduction) const {
  return is_alone() ? own : reduce(at::full({1}, own, at::kLong), reduction).item<int64_t>();
}

std::string Collectives::broadcast(std::string own, int root) const {
  if (is_alone()) return own;
  own.resize(max(processes_.rank() == root ? std::ssize(own) : 0));
  if (own.empty()) return own;
  const at::Tensor bytes = at::from_blob(own.data(), {std::ssize(own)}, at::kByte);
  std::vector<at::Tensor> tensors = {bytes.to(processes_.device_)};
  c10d::BroadcastOptions options;
  options.rootRank = root;
  exchange(processes_, [&] { return processes_.backend_->broadcast(tensors, options); });
  bytes.copy_(tensors[0]);
  return own;
}

std::vector<std::string> Collectives::gather(const std::string& own) const {
  std::vector<std::string> all(processes_.size());
  for (int rank = 0; rank < processes_.size(); ++rank) all[rank] = broadcast(own, rank);
  return all;
}

std::vector<std::vector<at::Tensor>> Collectives::gather(const std::vector<at::Tensor>& own) const {
  Safetensors packet;
  for (size_t i = 0; i < own.size(); ++i) packet.tensors[std::to_string(i)] = own[i];
  std::vector<std::vector<at::Tensor>> all;
  for (const std::string& bytes : gather(packet.to_bytes())) {
    const SafetensorsReader reader(std::as_bytes(std::span(bytes)));
    std::vector<at::Tensor>& tensors = all.emplace_back(reader.entries().size());
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = reader.read(std::to_string(i));
  }
  return all;
}

void Collectives::check_same(const std::string& fingerprint, std::string_view what) const {
  const std::vector<std::string> all = gather(fingerprint);
  const auto other =
      std::ranges::find_if(all, [&](const std::string& one) { return one != all[0]; });
  if (other != all.end())
    fail("process {} has {} than process 0; all need the same", other - all.begin(), what);
}

}  // namespace torchsmash
