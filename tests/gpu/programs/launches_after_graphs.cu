// After each kind of call on a graph, prints how many bytes the heap grows by for each plain launch.
#include <malloc.h>

#include <algorithm>

#include "failing.cuh"

constexpr int ROUNDS = 5, LAUNCHES = 40000;
cudaStream_t stream;

__global__ void count(int *total) { ++*total; }

double heap_bytes() {
  CHECK(cudaStreamSynchronize(stream));
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

// The median, since a tracer's own queues grow and shrink now and then.
void measure(const char *after, int *total) {
  double growth[ROUNDS];
  for (double &bytes : growth) {
    double before = heap_bytes();
    for (int launch = 0; launch < LAUNCHES; launch++) count<<<1, 1, 0, stream>>>(total);
    bytes = (heap_bytes() - before) / LAUNCHES;
  }
  std::sort(growth, growth + ROUNDS);
  printf("%s=%.1f\n", after, growth[ROUNDS / 2]);
}

cudaGraph_t capture(int *total) {
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int node = 0; node < 10; node++) count<<<1, 1, 0, stream>>>(total);
  CHECK(cudaStreamEndCapture(stream, &graph));
  return graph;
}

int main() {
  int *totals, found[2];
  cudaGraphExec_t executable;
  cudaGraphExecUpdateResultInfo outcome;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&totals, sizeof found));
  CHECK(cudaMemset(totals, 0, sizeof found));
  // Until the tracer's queues have reached their size.
  for (int launch = 0; launch < ROUNDS * LAUNCHES; launch++) count<<<1, 1, 0, stream>>>(totals);
  CHECK(cudaGraphInstantiate(&executable, capture(totals), 0));
  measure("instantiate", totals);
  CHECK(cudaGraphExecUpdate(executable, capture(totals + 1), &outcome));
  measure("update", totals);
  CHECK(cudaGraphUpload(executable, stream));
  CHECK(cudaGraphLaunch(executable, stream));
  measure("replay", totals);
  CHECK(cudaMemcpy(found, totals, sizeof found, cudaMemcpyDeviceToHost));
  return found[0] != 4 * ROUNDS * LAUNCHES || found[1] != 10;
}
