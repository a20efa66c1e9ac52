#include "torchsmash/weights/format/matrix.h"

#include "torchsmash/base/parallel.h"

namespace torchsmash {

void for_rows(int64_t rows, int64_t columns, c10::function_ref<void(int64_t, int64_t)> visit) {
  parallel_for(0, rows, kGrain / std::max<int64_t>(columns, 1) + 1, visit);
}

}  // namespace torchsmash
