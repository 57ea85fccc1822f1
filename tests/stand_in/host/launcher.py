"""Launches one kernel from two functions until stdin closes. A test knows these lines by number."""

import ctypes
import select

cuda = ctypes.CDLL("libcuda.so.1")
cuda.stand_in_kernel.restype = ctypes.c_void_p
kernel = ctypes.c_void_p(cuda.stand_in_kernel(b"chase", 1000))


def often() -> None:
    for _ in range(9):
        cuda.stand_in_launch(kernel)


def größe_測() -> None:
    cuda.stand_in_launch(kernel)


def serve() -> None:
    while not select.select([0], [], [], 0.05)[0]:
        often()
        größe_測()


if __name__ == "__main__":
    serve()
