// Kernels that each stall for one known reason. Tests find their lines by the comments in capitals.

// Every load needs the one before it.
extern "C" __global__ void chase(const unsigned *next, unsigned *out, int steps) {
  unsigned at = (blockIdx.x * blockDim.x + threadIdx.x) * 64;
#pragma unroll 1
  for (int step = 0; step < steps; step++) at = next[at];  // LOAD
  out[blockIdx.x * blockDim.x + threadIdx.x] = at;
}

// One warp works while the others wait for it.
extern "C" __global__ void meet(float *out, int rounds) {
  float value = threadIdx.x;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) {
    if (threadIdx.x < 32)
      for (int step = 0; step < 64; step++) value = value * 1.0001f + 0.5f;
    __syncthreads();  // BARRIER
  }
  out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}

__device__ __forceinline__ float inlined(float value) {
  for (int step = 0; step < 32; step++) value = __sinf(value) + 0.5f;  // INLINED
  return value;
}

__device__ __noinline__ float inner(float value) {
  return inlined(value) * 2.0f;  // INNER
}

__device__ __noinline__ float outer(float value) {
  return inner(value) + inner(value + 1.0f);  // OUTER
}

extern "C" __global__ void nested(float *out, int rounds) {
  float value = threadIdx.x;
#pragma unroll 1
  for (int round = 0; round < rounds; round++) value = outer(value);  // NESTED
  out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}
