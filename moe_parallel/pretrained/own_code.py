"""Choosing between a release's remote code and transformers' built-in class for the same architecture.

Remote code holds each expert in a separate module, which cannot be sharded. Kimi-K2's code, for example, is
DeepSeek-V3's under another name. The user may still have to trust the remote code for the sake of the tokenizer.
"""

import functools
import os

import torch
import torch.distributed as dist

from moe_parallel.errors import UsageError, first_line, logger
from moe_parallel.models.build import auto_class, build_empty
from moe_parallel.models.moe.find import find_experts, unsupported_reason
from moe_parallel.models.wrappers import is_remote
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo

Modules = frozenset[str]  # their names


def may_shard_experts(expert_degree: int | None) -> bool:
    """Whether the run may shard its experts. With no `expert_degree` given, any run on several ranks may."""
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    return (expert_degree or world_size) > 1


@functools.cache
def uses_own_code(
    repo: Repo, trust_remote_code: bool, needs_our_experts: bool = False, adapted: Modules = frozenset()
) -> bool:
    """Whether the model runs on the release's remote code instead of transformers' built-in class.

    Trusted remote code is used unless it cannot do the job and transformers' class can. `adapted` holds the names of an
    adapter's modules.
    """
    if not trust_remote_code:
        return False
    try:
        auto_class(built_in := read_config(repo))
    except UsageError:
        return True
    try:
        config = read_config(repo, trust_remote_code=True)
        if not is_remote(config):
            return True
        model = build_empty(config, torch.float32)
    except Exception as error:  # it was written for another release of transformers
        problem = f"fails here ({first_line(error)})"
    else:
        if needs_our_experts and any(map(unsupported_reason, find_experts(model).values())):
            problem = "has experts that cannot be sharded or adapted"
        elif not adapted <= {module for module, _ in model.named_modules()}:
            problem = "lacks the adapter's modules"
        else:
            return True
    logger.info(f"The code of {repo} {problem}, so the model runs on transformers' {built_in.model_type}.")
    return False
