// For tests on a GPU, which is simulated if LibTorch has no CUDA.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <gmock/gmock.h>

#include "tests/cuda/simulated_gpu.h"
#include "tests/support/expect.h"
#include "torchsmash/device/cuda_backend.h"

namespace torchsmash::testing {

class OnGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      check_device(gpu);
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    at::manual_seed(1);
  }

  c10::Stream current_stream() const {
    return c10::impl::VirtualGuardImpl(at::kCUDA).getStream(gpu);
  }

  /// Runs `work` with a stream that is not the default. The simulated GPU must get work on no
  /// other.
  void on_second_stream(const std::function<void(c10::Stream)>& work) const {
#ifdef SIMULATED_GPU
    const c10::Stream stream(c10::Stream::UNSAFE, gpu, 1);
    take_gpu_log();
#else
    const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getNewStream(gpu);
    current_stream().synchronize();
#endif
    const c10::StreamGuard guard(stream);
    work(stream);
#ifdef SIMULATED_GPU
    EXPECT_THAT(take_gpu_log().streams, ::testing::ElementsAre(stream.id()));
#endif
  }

  const at::Device gpu{at::kCUDA, 0};
  const at::NoGradGuard no_grad;
};

inline double error_between(const at::Tensor& actual, const at::Tensor& expected) {
  EXPECT_EQ(actual.sizes(), expected.sizes());
  return ((actual.cpu().to(at::kDouble) - expected).abs().max() / expected.abs().max())
      .item<double>();
}

}  // namespace torchsmash::testing
