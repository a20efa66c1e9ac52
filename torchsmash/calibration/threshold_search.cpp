#include "torchsmash/calibration/threshold_search.h"

#include <ATen/ATen.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <span>

namespace torchsmash {
namespace {

// Without its sign, a float's bits have the order of its magnitude.
constexpr unsigned kKeyBits = 32;
constexpr uint64_t kInfinity = 0xFF000000;

}  // namespace

ThresholdSearch::ThresholdSearch(double share, bool per_channel)
    : share_(share), per_channel_(per_channel), digit_bits_(per_channel ? 8 : 16) {}

void ThresholdSearch::add(const at::Tensor& vectors) {
  const auto width = static_cast<size_t>(vectors.size(1));
  channels_.resize(std::max(channels_.size(), per_channel_ ? width : 1));
  counts_.resize(channels_.size() << digit_bits_);
  const unsigned open_bits = kKeyBits - settled_bits_;
  const uint64_t digit_mask = (1U << digit_bits_) - 1;
  const at::Tensor values = vectors.contiguous();
  const float* value = values.data_ptr<float>();
  for (int64_t row = vectors.size(0); row > 0; --row) {
    for (size_t column = 0; column < width; ++column) {
      const uint64_t key = std::bit_cast<uint32_t>(*value++) << 1U;
      const size_t channel = per_channel_ ? column : 0;
      if (key < kInfinity && key >> open_bits == channels_[channel].key)
        ++counts_[(channel << digit_bits_) + (key >> (open_bits - digit_bits_) & digit_mask)];
    }
  }
}

bool ThresholdSearch::end_pass(const Collectives& collectives) {
  channels_.resize(collectives.max(std::ssize(channels_)));
  if (channels_.empty()) return false;
  counts_.resize(channels_.size() << digit_bits_);
  const at::Tensor own = at::from_blob(counts_.data(), {std::ssize(counts_)}, at::kLong);
  own.copy_(collectives.sum(own));
  for (size_t index = 0; index < channels_.size(); ++index) {
    Channel& channel = channels_[index];
    const auto counts = std::span(counts_).subspan(index << digit_bits_, size_t{1} << digit_bits_);
    const int64_t total = std::reduce(counts.begin(), counts.end());
    if (settled_bits_ == 0) {
      const auto keep =
          static_cast<int64_t>(static_cast<float>(total) * (1 - static_cast<float>(share_)));
      channel.keeps_none = keep == 0 && total > 0;
      channel.rank = total - std::min(keep, total);
    }
    // A model with randomness gives other values in each pass.
    channel.rank = std::min(channel.rank, total - 1);
    uint32_t digit = 0;
    for (; channel.rank >= counts[digit]; ++digit) channel.rank -= counts[digit];
    channel.key = channel.key << digit_bits_ | digit;
  }
  std::ranges::fill(counts_, 0);
  settled_bits_ += digit_bits_;
  return settled_bits_ < kKeyBits;
}

at::Tensor ThresholdSearch::result() const {
  std::vector<float> thresholds;
  thresholds.reserve(channels_.size());
  for (const Channel& channel : channels_) {
    const auto found = std::bit_cast<float>(channel.key >> 1U);
    thresholds.push_back(
        channel.keeps_none ? std::nextafter(found, std::numeric_limits<float>::max()) : found);
  }
  return at::tensor(thresholds);
}

at::Tensor threshold_of(const LayerInputs& inputs, double share) {
  ThresholdSearch search(share, /*per_channel=*/false);
  do {
    inputs.for_each_vector([&](const at::Tensor& vectors) { search.add(vectors); });
  } while (search.end_pass(inputs.collectives()));
  return search.result();
}

}  // namespace torchsmash
