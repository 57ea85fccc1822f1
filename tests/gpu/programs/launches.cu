// Launches one kernel in each of the runtime's ways, and makes one launch that fails.
#include "failing.cuh"

__global__ void chevrons() {}
__global__ void extended() {}
__global__ void cooperative() {}

int main() {
  chevrons<<<1, 1>>>();
  CHECK(cudaGetLastError());
  cudaLaunchConfig_t configuration = {};
  configuration.gridDim = configuration.blockDim = 1;
  CHECK(cudaLaunchKernelEx(&configuration, extended));
  CHECK(cudaLaunchCooperativeKernel(reinterpret_cast<void *>(cooperative), 1, 1, nullptr));
  CHECK(cudaDeviceSynchronize());
  chevrons<<<1, 4096>>>();  // More threads than a block may have.
  return cudaGetLastError() == cudaSuccess;
}
