"""Causal attention within each example of a packed sequence on a GPU, on the fastest kernel that the card has.

    interface.py  what a kernel is
    flash.py      FlashAttention-2, -3 and -4
    cudnn.py      cuDNN, with few distinct shapes
    branches.py   a flash kernel on the branches of a prefix tree
    op.py         the operation that a model calls, with its sinks

`attention/choice.py`, one folder up, checks and times the kernels.

Shapes: T tokens, H query heads, G key-value heads, D head size, N examples.
"""
