/* A program with other libraries in it. */
#include "host.h"

#include <fcntl.h>
#include <sys/mman.h>

/* Mapped last, the file comes first in the process's list. */
SCENARIO(with_a_file_mapped) {
  REQUIRE(mmap(NULL, 64 << 20, PROT_READ, MAP_PRIVATE, open(getenv("MAPPED_FILE"), O_RDONLY), 0) != MAP_FAILED);
  launch("add", 3);
  OK(cudaDeviceSynchronize());
}
