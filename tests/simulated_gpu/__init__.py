"""A simulated GPU, on which the product's CUDA branches run with real values. docs/contributing.md says what it shows.

    python -m tests.simulated_gpu --gpus 2 torchrun scripts/train_moe.py --expert_degree 2

    card.py           what the card poses as
    device.cpp        the device: memory, streams, generators, and CUDA's rules for a call
    build.py          compiling that
    native.py         loading it, and calling it from Python
    install.py        putting the parts below into torch
    cuda_module.py    `torch.cuda`
    matmuls.py        `grouped_mm`, and 16-bit matmuls that accumulate in fp32
    attention.py      flash and memory-efficient attention
    cudnn.py          cuDNN's attention, and a count of its plans
    sdpa.py           how `scaled_dot_product_attention` chooses among those
    other_kernels.py  a few more that differ from the CPU's
    nccl.py           collectives, over gloo
    order.py          the check that all ranks issue the same collectives
    compilers.py      Triton in its interpreter, and inductor with no code generation
    commands.py       running a whole program on such cards

The card has to be installed before torch is imported, so it runs in processes of its own.
"""
