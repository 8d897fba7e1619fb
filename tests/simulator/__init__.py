"""A GPU for machines that have none.

The real object launches into a mock driver. Its Triton kernels then run in Triton's interpreter,
and its CUDA kernels in an emulator, both on the memory of CPU tensors.
"""
