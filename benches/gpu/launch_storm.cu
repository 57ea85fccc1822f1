// The worst case for a tracer: empty kernels back to back.
// For each number on stdin it launches that many, waits for them and prints the nanoseconds that each took.
#include <chrono>
#include <cstdio>

__global__ void empty() {}

int main() {
  cudaStream_t stream;
  if (cudaStreamCreate(&stream)) return 1;
  for (int launches; scanf("%d", &launches) == 1; fflush(stdout)) {
    auto began = std::chrono::steady_clock::now();
    for (int i = 0; i < launches; i++) empty<<<1, 32, 0, stream>>>();
    if (cudaStreamSynchronize(stream)) return 1;
    printf("%.1f\n", std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count() / launches);
  }
}
