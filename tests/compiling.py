"""A backend of `torch.compile` that does all that inductor does for us but generate code, which takes the time."""

from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition

from moe_parallel.parallel import compile as compiling


def without_code_generation(graph, inputs, options):
    """Inductor's tracing, partitioning and call of our pass, with the graphs run as they are."""

    def finish(module, inputs):
        if ours := options.get("post_grad_custom_post_pass"):
            with torch._guards.detect_fake_mode(inputs):
                ours(module.graph)
            module.recompile()
        return make_boxed_func(module)

    from torch._inductor import config

    with config.patch(fallback_random=options.get("fallback_random", False)):
        return aot_autograd(fw_compiler=finish, partition_fn=min_cut_rematerialization_partition)(graph, inputs)


def use_backend(backend=without_code_generation):
    mock.patch.object(compiling, "DEFAULT_BACKEND", backend).start()
