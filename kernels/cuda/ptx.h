// Every instruction and every access to memory that the kernels use. Any compiler but nvcc gets the
// emulator's, which emulator/instructions.h also describes.
#pragma once

#ifndef __CUDACC__

#include "kernels/cuda/emulator/instructions.h"

#define TORCHSMASH_KERNEL
#define TORCHSMASH_KERNEL_FOR(BLOCKS)
#define TORCHSMASH_DEVICE inline
#define TORCHSMASH_UNROLL
#define TORCHSMASH_ROLLED

namespace torchsmash::kernels::cuda {
namespace ptx = emulator;
}

#else

#include <cuda_runtime.h>

#include <set>
#include <stdexcept>
#include <string>

#include "kernels/cuda/operands.h"

// It leaves registers for this many blocks on a processor.
#define TORCHSMASH_KERNEL_FOR(BLOCKS) __global__ __launch_bounds__(256, BLOCKS)
#define TORCHSMASH_KERNEL TORCHSMASH_KERNEL_FOR(1)
#define TORCHSMASH_DEVICE __device__ __forceinline__
#define TORCHSMASH_UNROLL _Pragma("unroll")
#define TORCHSMASH_ROLLED _Pragma("unroll 1")

extern "C" __device__ void __assertfail(const void*, const void*, unsigned, const void*, size_t);

namespace torchsmash::kernels::cuda::ptx {

extern __shared__ __align__(kPanelAlignment) std::byte shared_memory[];

TORCHSMASH_DEVICE int thread_x() { return static_cast<int>(threadIdx.x); }
TORCHSMASH_DEVICE int block_x() { return static_cast<int>(blockIdx.x); }
TORCHSMASH_DEVICE int block_y() { return static_cast<int>(blockIdx.y); }

// The shuffle tells the compiler that all lanes agree.
TORCHSMASH_DEVICE int warp_x() { return __shfl_sync(~0U, thread_x() / kLanes, 0); }

TORCHSMASH_DEVICE void stop(const char* cause) { __assertfail(cause, __FILE__, __LINE__, "", 1); }

template <typename T>
TORCHSMASH_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <typename T>
TORCHSMASH_DEVICE void store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

template <typename T>
TORCHSMASH_DEVICE T load_shared(int from) {
  return load<T>(__cvta_shared_to_generic(from));
}

template <typename T>
TORCHSMASH_DEVICE void store_shared(int to, T value) {
  store(__cvta_shared_to_generic(to), value);
}

// Without the shuffle, the compiler would work it out again for each access.
TORCHSMASH_DEVICE int shared_start() {
  return __shfl_sync(~0U, static_cast<int>(__cvta_generic_to_shared(shared_memory)), 0);
}

TORCHSMASH_DEVICE void barrier() { __syncthreads(); }

// A cache hint of `evict_first` would suit the weights, but is reported to crash an H100.
TORCHSMASH_DEVICE void copy_async(int to, const void* from, bool is_real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
               "l"(__cvta_generic_to_global(from)), "r"(is_real ? 16 : 0)
               : "memory");
}

TORCHSMASH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
TORCHSMASH_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#if __CUDA_ARCH__ >= 900
#define TORCHSMASH_FROM_SM90(...) asm volatile(__VA_ARGS__)
#else
#define TORCHSMASH_FROM_SM90(...)
#endif

TORCHSMASH_DEVICE void prefetch(const void* from, int bytes) {
  TORCHSMASH_FROM_SM90(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
      "r"(bytes));
}

TORCHSMASH_DEVICE void wait_for_earlier_kernels() {
  TORCHSMASH_FROM_SM90("griddepcontrol.wait;" :: : "memory");
}

TORCHSMASH_DEVICE void let_next_kernel_start() {
  TORCHSMASH_FROM_SM90("griddepcontrol.launch_dependents;");
}

TORCHSMASH_DEVICE Words<4> load_matrices(int row) {
  Words<4> r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(row)
               : "memory");
  return r;
}

TORCHSMASH_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
TORCHSMASH_DEVICE int count_ones(uint32_t bits) { return __popc(bits); }

TORCHSMASH_DEVICE uint32_t and_xor(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// In this form it becomes a modifier of the instruction that uses it.
TORCHSMASH_DEVICE uint32_t repeat_half(uint32_t pair, int half) {
  uint16_t low;
  uint16_t high;
  asm("mov.b32 {%0,%1}, %2;" : "=h"(low), "=h"(high) : "r"(pair));
  asm("mov.b32 %0, {%1,%1};" : "=r"(pair) : "h"(half == 0 ? low : high));
  return pair;
}

// Expands `INSTRUCTION` with the name that PTX has for `kType`.
#define TORCHSMASH_FOR_TYPE(INSTRUCTION) \
  if constexpr (kType == Type::kF16) {   \
    INSTRUCTION("f16");                  \
  } else {                               \
    INSTRUCTION("bf16");                 \
  }

template <Type kType>
TORCHSMASH_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t d;
#define TORCHSMASH_FMA(T) asm("fma.rn." T "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_FMA)
  return d;
}

template <Type kType>
TORCHSMASH_DEVICE uint32_t make_pair(float low, float high) {
  uint32_t d;
#define TORCHSMASH_CVT(T) asm("cvt.rn." T "x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_CVT)
  return d;
}

template <Type kType>
TORCHSMASH_DEVICE float widen(uint32_t pair) {
  if constexpr (kType == Type::kBf16) return __uint_as_float(pair << 16U);
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"(static_cast<uint16_t>(pair)));
  return d;
}

template <Type kType>
TORCHSMASH_DEVICE void mma(Sums& d, const Words<4>& a, uint32_t b0, uint32_t b1) {
#define TORCHSMASH_MMA(T)                                                   \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." T "." T             \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_MMA)
}

template <Type kType, int kSelector>
TORCHSMASH_DEVICE void mma_sparse(Sums& d, const Words<4>& a, const Words<4>& b, uint32_t places) {
#define TORCHSMASH_MMA_SP(T)                                                                  \
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32." T "." T          \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9,%10,%11}, {%0,%1,%2,%3}, %12, %13;" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                               \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), \
                 "r"(b[3]), "r"(places), "n"(kSelector))
  TORCHSMASH_FOR_TYPE(TORCHSMASH_MMA_SP)
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // LibTorch's next launch would report it again.
  throw std::runtime_error(std::string("a CUDA launch failed: ") + cudaGetErrorString(status));
}

template <typename... Arguments>
void launch(const Target& target, const Grid& grid, void (*kernel)(Arguments...),
            Arguments... arguments) {
  // Always the device's limit, as threads that launch the same kernel share the setting.
  thread_local std::set<std::pair<int, void (*)(Arguments...)> > raised;
  if (grid.shared_bytes > 48 * 1024 && !raised.contains({target.device, kernel})) {
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device));
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
    raised.emplace(target.device, kernel);
  }
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(grid.blocks, grid.blocks_y),
                                     .blockDim = dim3(grid.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(grid.shared_bytes),
                                     .stream = static_cast<cudaStream_t>(target.stream),
                                     .attrs = &early,
                                     .numAttrs = grid.starts_early && target.is_hopper ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace torchsmash::kernels::cuda::ptx

#include "kernels/cuda/ptx_warpgroup.h"

#endif
