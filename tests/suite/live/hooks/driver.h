/* The functions of a test driver. They have the names of hooked functions, and the arguments that are hardest to pass on. */
#include <stdint.h>

typedef uint64_t W;
typedef struct { char bytes[64]; } IpcHandle;
enum { LAUNCHED = 777 };
#define WORD(place) (0x0101010101010101u * ((place) + 1))

/* Gives `LAUNCHED` if each argument is the `WORD` of its place. */
int cuLaunchKernel(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W);
/* Copies the handle, and gives back the flags. */
int cuIpcOpenMemHandle_v2(char *copy, IpcHandle handle, unsigned flags);
/* Gives zero if the stack can be unwound as far as this return address. */
int cuCtxSynchronize(void *return_address);
