#pragma once

#include "torchsmash/evaluation/metric.h"

namespace torchsmash {

/// Returns whether `metric` is a word error rate against the first model's transcripts of `data`.
bool compares_with_first_transcripts(const Metric& metric, const DataModule& data);

}  // namespace torchsmash
