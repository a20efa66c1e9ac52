// Hopper's `wgmma`, which emulator/instructions.h describes. Only ptx.h includes this.
#pragma once

namespace torchsmash::kernels::cuda::ptx {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWarpgroups = true;
#define TORCHSMASH_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
inline constexpr bool kHasWarpgroups = false;
#define TORCHSMASH_ON_HOPPER(...)
#endif

TORCHSMASH_DEVICE void show_writes_to_warpgroups() {
  TORCHSMASH_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory");
}

template <size_t kCount>
TORCHSMASH_DEVICE void start_warpgroup(std::array<Words<4>, kCount>& operands) {
  TORCHSMASH_UNROLL
  for (size_t i = 0; i < 4 * kCount; ++i)  // Keeps the compiler from computing them later.
    asm volatile("" : "+r"(operands[i / 4][i % 4]));
  TORCHSMASH_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory");
}

TORCHSMASH_DEVICE void commit_warpgroup() {
  TORCHSMASH_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory");
}

template <int kPending>
TORCHSMASH_DEVICE void wait_for_warpgroup() {
  TORCHSMASH_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <size_t kOctets>
TORCHSMASH_DEVICE void finish_warpgroup(std::array<Sums, kOctets>& upper,
                                        std::array<Sums, kOctets>& lower) {
  wait_for_warpgroup<0>();
  TORCHSMASH_UNROLL
  for (size_t i = 0; i < 4 * kOctets; ++i)  // Keeps the compiler from reading them earlier.
    asm volatile("" : "+f"(upper[i / 4][i % 4]), "+f"(lower[i / 4][i % 4]));
}

/// A swizzle of 128 bytes, and 1,024 bytes from one octet of inputs to the next.
TORCHSMASH_DEVICE uint64_t descriptor(int panel) {
  return uint64_t{0x40000040} << 32U | (0x10000U + (static_cast<uint32_t>(panel) >> 4U));
}

#define TORCHSMASH_D1(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define TORCHSMASH_D4(i) \
  TORCHSMASH_D1(i), TORCHSMASH_D1(i + 1), TORCHSMASH_D1(i + 2), TORCHSMASH_D1(i + 3)
#define TORCHSMASH_FIRST_32                                                                    \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24," \
  "%25,%26,%27,%28,%29,%30,%31"
#define TORCHSMASH_NEXT_32                                                                       \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54," \
  "%55,%56,%57,%58,%59,%60,%61,%62,%63"

// `FORM` and `K` name the instruction. `AFTER_32` and `AFTER_64` are what follows the descriptor,
// with as many sums.
#define TORCHSMASH_WGMMA(T, FORM, K, AFTER_32, AFTER_64, ...)                                     \
  if constexpr (kOctets == 8) {                                                                   \
    TORCHSMASH_ON_HOPPER(                                                                         \
        "wgmma.mma_async" FORM ".sync.aligned.m64n64" K ".f32." T "." T " {" TORCHSMASH_FIRST_32  \
        "}, {%32,%33,%34,%35}, %36, " AFTER_32 "1, 1, 1, 0;" : TORCHSMASH_D4(0),                  \
        TORCHSMASH_D4(4) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), __VA_ARGS__);              \
  } else {                                                                                        \
    TORCHSMASH_ON_HOPPER("wgmma.mma_async" FORM ".sync.aligned.m64n128" K ".f32." T "." T         \
                         " {" TORCHSMASH_FIRST_32 "," TORCHSMASH_NEXT_32                          \
                         "}, {%64,%65,%66,%67}, %68, " AFTER_64 "1, 1, 1, 0;" : TORCHSMASH_D4(0), \
                         TORCHSMASH_D4(4), TORCHSMASH_D4(8), TORCHSMASH_D4(12) : "r"(a[0]),       \
                         "r"(a[1]), "r"(a[2]), "r"(a[3]), __VA_ARGS__);                           \
  }

template <Type kType, size_t kOctets>
  requires(kOctets == 8 || kOctets == 16)
TORCHSMASH_DEVICE void wgmma(std::array<Sums, kOctets>& d, const Words<4>& a, int b) {
#define TORCHSMASH_DENSE(T) TORCHSMASH_WGMMA(T, "", "k16", "", "", "l"(descriptor(b)))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_DENSE)
}

template <Type kType, int kSelector, size_t kOctets>
  requires(kOctets == 8 || kOctets == 16)
TORCHSMASH_DEVICE void wgmma_sparse(std::array<Sums, kOctets>& d, const Words<4>& a, int b,
                                    uint32_t places) {
#define TORCHSMASH_SPARSE(T)                                                                     \
  TORCHSMASH_WGMMA(T, ".sp", "k32", "%37, %38, ", "%69, %70, ", "l"(descriptor(b)), "r"(places), \
                   "n"(kSelector))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_SPARSE)
}

}  // namespace torchsmash::kernels::cuda::ptx
