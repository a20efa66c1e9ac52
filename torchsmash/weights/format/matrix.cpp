#include "torchsmash/weights/format/matrix.h"

namespace torchsmash {

// `at::parallel_for` is inline, and calls the OpenMP runtime of the compiler that builds it. Only
// this shared library may do so, since a program may link the static ones with another compiler.
void for_rows(int64_t rows, int64_t columns, c10::function_ref<void(int64_t, int64_t)> visit) {
  at::parallel_for(0, rows, kGrain / std::max<int64_t>(columns, 1) + 1, visit);
}

}  // namespace torchsmash
