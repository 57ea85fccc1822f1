// Prints how many bytes the heap grows by for each plain launch: after another thread has made a graph, then this one.
#include <malloc.h>

#include <algorithm>
#include <thread>

#include "failing.cuh"

constexpr int ROUNDS = 7, LAUNCHES = 40000;
cudaStream_t stream;

__global__ void count(int *total) { ++*total; }

double heap_bytes() {
  CHECK(cudaStreamSynchronize(stream));
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

// The median, since a tracer's own queues grow and shrink now and then.
void measure(int *total) {
  double growth[ROUNDS];
  for (double &bytes : growth) {
    double before = heap_bytes();
    for (int launch = 0; launch < LAUNCHES; launch++) count<<<1, 1, 0, stream>>>(total);
    bytes = (heap_bytes() - before) / LAUNCHES;
  }
  std::sort(growth, growth + ROUNDS);
  printf("%.1f\n", growth[ROUNDS / 2]);
}

void make_graph(cudaGraphExec_t *executable, int *total) {
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int node = 0; node < 10; node++) count<<<1, 1, 0, stream>>>(total);
  CHECK(cudaStreamEndCapture(stream, &graph));
  CHECK(cudaGraphInstantiate(executable, graph, 0));
}

int main() {
  int *total, found;
  cudaGraphExec_t executable;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&total, sizeof found));
  CHECK(cudaMemset(total, 0, sizeof found));
  // Until the tracer's queues have reached their size.
  for (int launch = 0; launch < ROUNDS * LAUNCHES; launch++) count<<<1, 1, 0, stream>>>(total);
  std::thread(make_graph, &executable, total).join();
  CHECK(cudaGraphLaunch(executable, stream));
  measure(total);
  make_graph(&executable, total);
  CHECK(cudaGraphLaunch(executable, stream));
  measure(total);
  CHECK(cudaMemcpy(&found, total, sizeof found, cudaMemcpyDeviceToHost));
  return found != 3 * ROUNDS * LAUNCHES + 20;
}
