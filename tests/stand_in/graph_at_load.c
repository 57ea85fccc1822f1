/* A library that makes and launches a graph as it is loaded, while its thread holds the dynamic loader's lock. */
#include <stdlib.h>

#include "stand_in.h"

__attribute__((constructor)) static void launch_a_graph(void) {
  Stream *stream;
  Graph *graph, *executable;
  Kernel *kernel = stand_in_kernel("node", 1000);
  if (cudaStreamCreate(&stream) || cudaStreamBeginCapture(stream, 0) ||
      cudaLaunchKernel(kernel, (dim3){1, 1, 1}, (dim3){1, 1, 1}, NULL, 0, stream) ||
      cudaStreamEndCapture(stream, &graph) || cudaGraphInstantiate(&executable, graph, 0) ||
      cudaGraphLaunch(executable, stream))
    abort();
}
