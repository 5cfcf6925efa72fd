// All that the kernels ask of the GPU and its runtime. The tests put a CPU emulation in this header's place, and run
// every other line of the backend as it is.
#ifndef UBNET_HARDWARE_CUH
#define UBNET_HARDWARE_CUH

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define DEVICE __device__ __forceinline__
#define HOST_DEVICE __host__ __device__ __forceinline__

namespace ubnet::gpu {

// Volatile, or the compiler computes all that follows from it, for every branch, ahead of the loops, and spills that.
DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

DEVICE int block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE float shuffle_xor(float value, int lanes) { return __shfl_xor_sync(0xffffffff, value, lanes); }

DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

DEVICE uint32_t shared_address(const char* at) { return static_cast<uint32_t>(__cvta_generic_to_shared(at)); }

// ---- Numbers ----

DEVICE float float_from_bits(uint32_t bits) { return __uint_as_float(bits); }
DEVICE uint32_t bits_of_float(float value) { return __float_as_uint(value); }

DEVICE float float_from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE uint32_t round_to_halves(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE uint32_t round_to_bfloats(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

// ---- Memory: 2, 4, 8 or 16 bytes in one instruction, at an address that is a multiple of that ----

template <int kBytes>
DEVICE void read(const char* from, uint32_t* words) {
  if constexpr (kBytes == 2) words[0] = *reinterpret_cast<const uint16_t*>(from);
  if constexpr (kBytes == 4) words[0] = *reinterpret_cast<const uint32_t*>(from);
  if constexpr (kBytes == 8) {
    const uint2 v = *reinterpret_cast<const uint2*>(from);
    words[0] = v.x, words[1] = v.y;
  }
  if constexpr (kBytes == 16) {
    const uint4 v = *reinterpret_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  }
}

template <int kBytes>
DEVICE void write(char* to, const uint32_t* words) {
  if constexpr (kBytes == 2) *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(words[0]);
  if constexpr (kBytes == 4) *reinterpret_cast<uint32_t*>(to) = words[0];
  if constexpr (kBytes == 8) *reinterpret_cast<uint2*>(to) = make_uint2(words[0], words[1]);
  if constexpr (kBytes == 16) *reinterpret_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
}

#define UBNET_STREAM "ld.global.nc.L2::128B"

// `read`, for global memory that this launch does not write, and whose neighbouring bytes will be wanted too.
template <int kBytes>
DEVICE void stream(const char* from, uint32_t* words) {
  if constexpr (kBytes == 2) asm volatile(UBNET_STREAM ".u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if constexpr (kBytes == 4) asm volatile(UBNET_STREAM ".u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if constexpr (kBytes == 8) {
    asm volatile(UBNET_STREAM ".v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
  }
  if constexpr (kBytes == 16) {
    asm volatile(UBNET_STREAM ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(from));
  }
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros there if they are not `present`.
DEVICE void copy_async(char* to, const char* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores: a whole warp calls these together ----

// Loads four 8×8 matrices of 16-bit values from shared memory. Lane 8i + r gives the address of row r of matrix i.
// Lane 4g + t gets from each matrix the columns 2t and 2t + 1 of row g, or of its transpose's.
template <bool kTranspose>
DEVICE void load_fragments(const char* row, uint32_t (&fragments)[4]) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sum[16×8] += a[16×16] · b[8×16]ᵀ, in bfloat16 or else float16. The fragments of `a` are its top left, bottom left,
// top right and bottom right; those of `b` its left and right. Lane 4g + t sums columns 2t, 2t + 1 of rows g, g + 8.
template <bool kBfloat>
DEVICE void multiply_fragments(float (&sum)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
  if constexpr (kBfloat) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  }
}

// ---- The runtime ----

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

// Makes a device the thread's current one for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (device_ != previous_) check(cudaSetDevice(device_));
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// Throws unless the binary holds code that the current device can run.
template <class Kernel>
void check_runnable(Kernel kernel) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
}

template <class Argument>
void launch_kernel(void (*kernel)(Argument), int blocks, int threads, int shared_bytes, uintptr_t stream,
                   Argument argument) {
  constexpr int kDefaultShared = 48 * 1024, kMostShared = 99 * 1024;  // the least that a GPU from sm_80 on allows
  if (shared_bytes > kDefaultShared) {
    static thread_local int allowed_on = -1;  // no two kernels take the same argument, so each has its own
    int device;
    check(cudaGetDevice(&device));
    if (device != allowed_on) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostShared));
    }
    allowed_on = device;
  }
  void* pointers[] = {&argument};
  check(cudaLaunchKernel(kernel, blocks, threads, pointers, shared_bytes, reinterpret_cast<cudaStream_t>(stream)));
}

}  // namespace ubnet::gpu

#endif
