// Runs the kernels of stalls.cuh: `stalls` once each, `stalls hazards` through a graph, streams and a reset.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "stalls.cuh"

#define OK(call) \
  if (cudaError_t error = (call)) printf("%s: %s\n", #call, cudaGetErrorName(error)), exit(1)

constexpr int BLOCKS = 264;

float *allocate() {
  float *out;
  OK(cudaMalloc(&out, BLOCKS * 512 * sizeof *out));
  return out;
}

void run_chase(float *out) {
  std::vector<unsigned> order(1 << 25);
  for (unsigned at = 0; at < order.size(); at++) order[at] = (at * 1664525 + 1013904223) % order.size();
  unsigned *next;
  OK(cudaMalloc(&next, order.size() * sizeof *next));
  OK(cudaMemcpy(next, order.data(), order.size() * sizeof *next, cudaMemcpyDefault));
  chase<<<BLOCKS, 256>>>(next, reinterpret_cast<unsigned *>(out), 20000);
}

double seconds_on_streams(int count, float *out) {
  cudaStream_t streams[2];
  for (auto &stream : streams) OK(cudaStreamCreate(&stream));
  auto began = std::chrono::steady_clock::now();
  for (int index = 0; index < count; index++) nested<<<1, 32, 0, streams[index]>>>(out, 100000);
  OK(cudaDeviceSynchronize());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

void hazards(float *out) {
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamCreate(&stream));
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  meet<<<BLOCKS, 512, 0, stream>>>(out, 10000);
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiate(&executable, graph, 0));
  for (int replay = 0; replay < 20; replay++) OK(cudaGraphLaunch(executable, stream));
  seconds_on_streams(1, out);
  puts(seconds_on_streams(2, out) < 1.5 * seconds_on_streams(1, out) ? "concurrent" : "serial");
  OK(cudaDeviceReset());
  run_chase(allocate());
}

int main(int count, char **) {
  float *out = allocate();
  if (count > 1) {
    hazards(out);
  } else {
    run_chase(out);
    meet<<<BLOCKS, 512>>>(out, 100000);
    nested<<<BLOCKS, 256>>>(out, 20000);
  }
  OK(cudaDeviceSynchronize());
}
