// The slow headers that most sources include.
#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/library.h>
#include <torch/nn.h>

#include <filesystem>
#include <nlohmann/json.hpp>
