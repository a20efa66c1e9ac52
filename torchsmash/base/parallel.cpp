#include "torchsmash/base/parallel.h"

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

#include "torchsmash/base/fail.h"

namespace torchsmash {

void parallel_for(int64_t begin, int64_t end, int64_t grain,
                  c10::function_ref<void(int64_t, int64_t)> visit) {
  struct Work {
    c10::function_ref<void(int64_t, int64_t)> visit;
    std::atomic_flag has_failed = {};
    std::exception_ptr failure = {};  // LibTorch's C interface would keep only its message.
  } work{visit};
  const auto run = [](int64_t first, int64_t last, void* context) {
    Work& shared = *static_cast<Work*>(context);
    try {
      shared.visit(first, last);
    } catch (...) {
      if (!shared.has_failed.test_and_set()) shared.failure = std::current_exception();
    }
  };
  if (torch_parallel_for(begin, end, grain, run, &work) != AOTI_TORCH_SUCCESS)
    fail_system("LibTorch cannot run its threads");
  if (work.failure) std::rethrow_exception(work.failure);
}

}  // namespace torchsmash
