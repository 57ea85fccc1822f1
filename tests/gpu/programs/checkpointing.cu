// Has the driver move its state to the host and back twice, with launches before, between and after.
#include <cuda.h>

#include "failing.cuh"

#define CHECK_DRIVER(call) \
  if (CUresult error = call) fprintf(stderr, "%s: %d\n", #call, error), _Exit(1)

constexpr int LAUNCHES = 25;

__global__ void add_one(int *total) { ++*total; }

void launch(int *total) {
  for (int count = 0; count < LAUNCHES; count++) add_one<<<1, 1>>>(total);
  CHECK(cudaDeviceSynchronize());
}

void checkpoint_and_restore() {
  CUcheckpointLockArgs lock = {};
  CUcheckpointCheckpointArgs checkpoint = {};
  CUcheckpointRestoreArgs restore = {};
  CUcheckpointUnlockArgs unlock = {};
  CHECK_DRIVER(cuCheckpointProcessLock(getpid(), &lock));
  CHECK_DRIVER(cuCheckpointProcessCheckpoint(getpid(), &checkpoint));
  // The tracer's threads wake meanwhile, and find the driver locked.
  usleep(500000);
  CHECK_DRIVER(cuCheckpointProcessRestore(getpid(), &restore));
  CHECK_DRIVER(cuCheckpointProcessUnlock(getpid(), &unlock));
}

int main() {
  int *total, found;
  CHECK(cudaMalloc(&total, sizeof found));
  CHECK(cudaMemset(total, 0, sizeof found));
  launch(total);
  for (int round = 0; round < 2; round++) checkpoint_and_restore(), launch(total);
  CHECK(cudaMemcpy(&found, total, sizeof found, cudaMemcpyDeviceToHost));
  return found != 3 * LAUNCHES;
}
