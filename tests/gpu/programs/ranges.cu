// NVTX ranges around known numbers of launches, after a warm-up that ends at cudaProfilerStart.
#include <cuda_profiler_api.h>
#include <nvtx3/nvToolsExt.h>

#include <thread>

void in_library_range(void (*work)());

__global__ void cold() {}
__global__ void hot() {}

void launch(int times) {
  while (times--) hot<<<1, 1>>>();
}

int main() {
  nvtxRangePushA("before CUDA");
  nvtxRangePop();
  nvtxRangePushA("warm-up");
  for (int i = 0; i < 7; i++) cold<<<1, 1>>>();
  cudaGraph_t graph;
  cudaGraphExec_t replay;
  cudaStreamBeginCapture(cudaStreamPerThread, cudaStreamCaptureModeGlobal);
  for (int i = 0; i < 2; i++) hot<<<1, 1, 0, cudaStreamPerThread>>>();
  cudaStreamEndCapture(cudaStreamPerThread, &graph);
  cudaGraphInstantiate(&replay, graph);
  nvtxRangePop();

  cudaProfilerStart();
  nvtxRangePushA("outer");
  launch(1);
  nvtxRangePushW(L"inner é");
  launch(2);
  in_library_range([] { launch(3); });
  nvtxRangePop();
  nvtxRangeId_t handed_over = nvtxRangeStartA("handed over");
  launch(4);
  std::thread([=] { nvtxRangeEnd(handed_over); }).join();
  launch(5);
  cudaGraphLaunch(replay, cudaStreamPerThread);
  nvtxRangePop();
  nvtxRangePop();  // One too many.
  nvtxRangePushA("never closed");
  launch(6);
  cudaProfilerStop();

  for (int i = 0; i < 8; i++) cold<<<1, 1>>>();
  cudaGraphLaunch(replay, cudaStreamPerThread);
  return cudaDeviceSynchronize();
}
