"""Triton kernels, within what both the CUDA and the XPU compiler take.

So no inline assembly and no vendor library, every `tl.dot` is at least 16 on each side, offsets
into weights and pages are 64-bit, and no kernel needs more than 64 KiB of shared memory. An
activation comes as a pointer and a row stride. Sums are float32. To a kernel, every argument that
is not a constant is a `tl.tensor`, be it a pointer or a number.
"""
