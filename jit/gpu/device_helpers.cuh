// What generated CUDA kernels have besides scalar_math.h. Its text follows that in every source.

#define EACH(counter, count) _Pragma("unroll") for (int counter = 0; counter < count; ++counter)

// Its alignment lets one instruction move it.
template <class Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Group {
  Element lanes[kWidth];
};

extern __shared__ __align__(16) char block_memory[];

// A row has `tile` threads, a power of two, which differ in threadIdx.x. If they are more than a
// warp, they are the whole block.
static __device__ __forceinline__ unsigned lanes_of_row(int tile) {
  return tile >= 32 ? 0xffffffffU : ((1U << tile) - 1) << (threadIdx.y * tile % 32);
}

static __device__ __forceinline__ void sync_row(int tile) {
  if (tile > 32) {
    __syncthreads();
  } else {
    __syncwarp(lanes_of_row(tile));
  }
}

// Gives all threads of a row the combination of their values, and is a barrier among them.
template <class T, class Combine>
static __device__ __forceinline__ T reduce_row(T value, int tile, T* of_warps, Combine combine) {
  const unsigned lanes = lanes_of_row(tile);
  EACH(level, 5) {
    if (1 << level < tile) value = combine(value, (T)__shfl_xor_sync(lanes, value, 1 << level));
  }
  if (tile > 32 && threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  sync_row(tile);
  if (tile <= 32) return value;
  value = of_warps[threadIdx.x & (tile / 32 - 1)];
  EACH(level, 5) {
    if (32 << level < tile) value = combine(value, (T)__shfl_xor_sync(lanes, value, 1 << level));
  }
  return value;
}
