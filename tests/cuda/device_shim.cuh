// Lets the host's C++ compiler build CUDA text, to be run by emulated_grid.cc.

#define __CUDACC_RTC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ thread_local  // A block's threads are fibers of one thread.

extern "C" {
struct Triple {
  unsigned x, y, z;
};
extern const Triple threadIdx, blockIdx, blockDim;
void emulated_sync_block();
unsigned long long emulated_shuffle(unsigned mask, unsigned long long value, unsigned lane_bits);
}

template <class To, class From>
static To same_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}

#define __float_as_uint same_bits<unsigned, float>
#define __uint_as_float same_bits<float, unsigned>
#define __double_as_longlong same_bits<long long, double>
#define __longlong_as_double same_bits<double, long long>

#define __syncthreads emulated_sync_block
#define __syncwarp(mask) emulated_shuffle(mask, 0, 0)

template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int lane_bits) {
  return same_bits<T>(emulated_shuffle(mask, same_bits<unsigned long long>(value), lane_bits));
}

#define UNARY(name)                                                       \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                                  \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(ceil) UNARY(cos) UNARY(erf) UNARY(exp) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(log1p)
UNARY(rint) UNARY(sin) UNARY(sqrt) UNARY(tanh) UNARY(trunc)
BINARY(copysign) BINARY(fmod) BINARY(pow)
#undef UNARY
#undef BINARY

// As EmulatedKernel.
struct KernelDescription {
  unsigned long argument_bytes;
  unsigned max_threads;
  void (*run_thread)(const void* argument);
};
#define DESCRIBE(name, max_threads)                                 \
  extern "C" const KernelDescription name##_description{            \
      sizeof(name##_arguments), max_threads,                        \
      [](const void* argument) { name(*(const name##_arguments*)argument); }};
