/* Works on both sides of a checkpoint, and fails if the driver refuses that. It is a program of its own, because linking
 * to the driver's function is what keeps CUPTI away. */
#include "stand_in.h"

int cuCheckpointProcessLock(void);

static void launch(const char *name, int times) {
  Kernel *kernel = stand_in_kernel(name, 10000);
  while (times--) stand_in_launch(kernel);
  cudaDeviceSynchronize();
}

int main(void) {
  Stream *stream;
  Graph *graph, *executable;
  char *memory;
  cudaMalloc((void **)&memory, 16), cudaStreamCreate(&stream), cudaStreamBeginCapture(stream, 0);
  cudaLaunchKernel(stand_in_kernel("node", 1000), (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream);
  cudaMemcpyAsync(memory, memory + 8, 8, DEVICE_TO_DEVICE, stream), cudaMemsetAsync(memory, 0, 4, stream);
  cudaStreamEndCapture(stream, &graph), cudaGraphInstantiate(&executable, graph, 0);
  launch("before", 30);
  if (cuCheckpointProcessLock()) return 1;
  for (int count = 0; count < 5; count++) cudaGraphLaunch(executable, stream);
  launch("after", 20);
}
