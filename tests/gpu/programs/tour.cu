// Makes each kind of CUDA call that we trace, a fixed number of times, and checks its own results.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#define CHECK(call) \
  if (call) fprintf(stderr, "line %d failed: %s\n", __LINE__, #call), exit(1)

constexpr int N = 1 << 20;
constexpr size_t BYTES = N * sizeof(float);

template <class T, int Step> __global__ void add(T *values) { values[blockIdx.x * blockDim.x + threadIdx.x] += Step; }

__global__ void reverse_blocks(float *values) {
  extern __shared__ float tile[];
  values += blockIdx.x * blockDim.x;
  tile[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}

// Unsigned, so that it ends if the counter goes back, as it does when another process faults.
extern "C" __global__ void spin(unsigned long long cycles) {
  for (unsigned long long began = clock64(); clock64() - began < cycles;) {}
}

void launch_through_the_driver() {
  CUfunction function;
  long long cycles = 1000;
  void *arguments[] = {&cycles};
  CHECK(cudaGetFuncBySymbol(&function, reinterpret_cast<void *>(spin)));
  for (int i = 0; i < 3; i++) CHECK(cuLaunchKernel(function, 2, 3, 4, 8, 4, 2, 0, nullptr, arguments, nullptr));
}

void replay_a_graph(cudaStream_t stream, float *values, float *copy, float *pinned) {
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  CHECK(cudaMemsetAsync(copy, 0, BYTES, stream));
  for (int i = 0; i < 4; i++) add<float, 2><<<N / 256, 256, 0, stream>>>(values);
  CHECK(cudaMemcpyAsync(pinned, values, BYTES, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(&replay, graph));
  for (int i = 0; i < 5; i++) CHECK(cudaGraphLaunch(replay, stream));
  CHECK(cudaStreamSynchronize(stream));
  CHECK(cudaGraphExecDestroy(replay));
  CHECK(cudaGraphDestroy(graph));
}

void overlap_on_threads() {
  std::vector<std::thread> threads;
  for (int t = 0; t < 4; t++)
    threads.emplace_back([] {
      for (int i = 0; i < 10; i++) spin<<<1, 32, 0, cudaStreamPerThread>>>(1'000'000);
      CHECK(cudaStreamSynchronize(cudaStreamPerThread));
    });
  for (auto &thread : threads) thread.join();
}

int main() {
  std::vector<float> pageable(N, 1);
  float *values, *copy, *pinned, *scratch;
  cudaStream_t stream;
  cudaEvent_t done;
  CHECK(cudaMalloc(&values, BYTES));
  CHECK(cudaMalloc(&copy, BYTES));
  CHECK(cudaMallocHost(&pinned, BYTES));
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaEventCreate(&done));

  CHECK(cudaMemcpy(values, pageable.data(), BYTES, cudaMemcpyHostToDevice));
  for (int i = 0; i < 100; i++) add<float, 1><<<N / 256, 256, 0, stream>>>(values);
  reverse_blocks<<<N / 128, 128, 128 * sizeof(float), stream>>>(values);
  CHECK(cudaMemcpyAsync(copy, values, BYTES, cudaMemcpyDefault, stream));
  CHECK(cudaMemcpy2DAsync(pinned, 4096, copy, 4096, 1024, 16, cudaMemcpyDeviceToHost, stream));
  CHECK(cudaMemcpyPeerAsync(copy, 0, values, 0, 4096, stream));
  CHECK(cudaMallocAsync(&scratch, 2 * BYTES, stream));
  CHECK(cudaMemsetAsync(scratch, 0, 2 * BYTES, stream));
  CHECK(cudaFreeAsync(scratch, stream));
  CHECK(cudaEventRecord(done, stream));
  CHECK(cudaEventSynchronize(done));

  add<float, 1><<<1, 4096>>>(values);  // More threads than a block may have.
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(cudaMalloc(&scratch, size_t(1) << 50) != cudaErrorMemoryAllocation);
  cudaGetLastError();

  launch_through_the_driver();
  replay_a_graph(stream, values, copy, pinned);
  overlap_on_threads();
  CHECK(cudaDeviceSynchronize());
  CHECK(cudaFree(copy));  // `values` is still held at exit.
  printf("result %g\n", pinned[N - 1]);
  return pinned[N - 1] != 1 + 100 + 5 * 4 * 2;
}
