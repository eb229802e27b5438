"""Our own Triton kernels. Importing any module here needs Triton.

Every kernel accumulates in fp32, computes its offsets in 64 bits, and uses no atomics. Sizes of the model are
compile-time constants. The number of tokens never is, so a new count compiles and tunes nothing.
"""
