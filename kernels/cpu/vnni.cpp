// Highway uses VNNI only along with all of Ice Lake's AVX-512. Cascade Lake has it without those
// extensions, and Alder Lake without any AVX-512, so this compiles the integer matmuls for both.
#include "kernels/cpu/vnni.h"

#define TORCHSMASH_ADDS_VNNI
#define HWY_DISABLED_TARGETS ~(HWY_AVX2 | HWY_AVX3 | HWY_EMU128 | HWY_SCALAR)

// Other namespaces keep the linker from merging these inline functions with those of
// kernel_set.cpp.
#define N_AVX2 N_AVX2_VNNI
#define N_AVX3 N_AVX3_VNNI

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vnni.cpp"
#include <hwy/foreach_target.h>  // Must come before highway.h.

#include <hwy/highway.h>

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
#include <cpuid.h>

#include "kernels/cpu/gemm_static-inl.h"
#include "kernels/cpu/matmul_int8-inl.h"

namespace torchsmash::kernels::HWY_NAMESPACE {

inline std::optional<KernelSet> add_vnni(KernelSet set) {
  constexpr bool kIsWide = HWY_TARGET == HWY_AVX3;
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __get_cpuid_count(7, kIsWide ? 0 : 1, &eax, &ebx, &ecx, &edx);
  if ((kIsWide ? ecx & bit_AVX512VNNI : eax & bit_AVXVNNI) == 0) return std::nullopt;
  set.name = kIsWide ? "cascade-lake-vnni" : "avx2-vnni";
  set.matmul_int8 = matmul_int8;
  set.matmul_static = matmul_static;
  return set;
}

}  // namespace torchsmash::kernels::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace torchsmash::kernels {

std::optional<KernelSet> with_vnni(int64_t target, KernelSet set) {
  using Add = std::optional<KernelSet> (*)(KernelSet);
  const Add wide = HWY_CHOOSE_AVX3(add_vnni);
  const Add narrow = HWY_CHOOSE_AVX2(add_vnni);
  const Add add = target == HWY_AVX3 ? wide : target == HWY_AVX2 ? narrow : nullptr;
  return add == nullptr ? std::nullopt : add(set);
}

}  // namespace torchsmash::kernels
#endif
