/* The functions of a test driver. They have the names of hooked functions, and the arguments that are hardest to pass on. */
#include <stdint.h>

typedef uint64_t W;
typedef struct { char bytes[64]; } IpcHandle;
enum { LAUNCHED = 777 };
#define WORD(place) (0x0101010101010101u * ((place) + 1))
#define ALL_WORDS                                                                                                  \
  WORD(0), WORD(1), WORD(2), WORD(3), WORD(4), WORD(5), WORD(6), WORD(7), WORD(8), WORD(9), WORD(10), WORD(11), \
      WORD(12), WORD(13), WORD(14), WORD(15)

/* Gives `LAUNCHED` if each argument is the `WORD` of its place. */
int cuLaunchKernel(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W);
/* Copies the handle, and gives back the flags. */
int cuIpcOpenMemHandle_v2(char *copy, IpcHandle handle, unsigned flags);
/* Gives zero if the stack can be unwound as far as this return address. */
int cuCtxSynchronize(void *return_address);
/* Counts its calls in `starts`. */
int cuProfilerStart(void);
extern int starts;
