#include "torchsmash/data/hold_out.h"

#include <algorithm>

namespace torchsmash {

std::pair<DataModule, DataModule> hold_out(const DataModule& data, int64_t period) {
  if (data.size() < 2) return {data, data};
  period = std::min(period, data.size());
  const int64_t held = data.size() / period;
  const auto read_held = [=](int64_t i) { return data.batch(period * i + period - 1); };
  const auto read_rest = [=](int64_t i) { return data.batch(i + i / (period - 1)); };
  return {DataModule::from_callback(held, read_held),
          DataModule::from_callback(data.size() - held, read_rest)};
}

std::pair<DataModule, DataModule> hold_out_few(const DataModule& data, int64_t count) {
  const int64_t period = data.size() / count;
  const int64_t place = period / 2;
  const auto read_held = [=](int64_t i) { return data.batch(period * i + place); };
  const auto read_rest = [=](int64_t i) {
    return data.batch(i < place ? i : i + std::min(count, (i - place) / (period - 1) + 1));
  };
  return {DataModule::from_callback(count, read_held),
          DataModule::from_callback(data.size() - count, read_rest)};
}

DataModule without(const DataModule& data, const DataModule& held_out) {
  std::vector<at::Tensor> held(held_out.size());
  for (int64_t i = 0; i < held_out.size(); ++i) held[i] = held_out.batch(i).inputs.at(0);
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < data.size(); ++i) {
    const at::Tensor input = data.batch(i).inputs.at(0);
    if (std::ranges::none_of(held, [&](const at::Tensor& one) { return one.equal(input); }))
      kept.push_back(i);
  }
  if (std::ssize(kept) == data.size()) return data;
  if (kept.empty()) return {};
  return DataModule::from_callback(
      std::ssize(kept), [=](int64_t i) { return data.batch(kept[i]); }, data.protocol());
}

}  // namespace torchsmash
