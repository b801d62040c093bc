"""A small language of vectors, in which the CPU kernels are written, and its compiler on numba's LLVM."""
