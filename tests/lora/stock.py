"""Stock PEFT as the reference, and its layout of expert adapters, worked out apart from the library's own."""

import re

import torch
from peft import LoraConfig, get_peft_model

from moe_parallel.distributed.shards import fill_from
from tests.reference import load_plain

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def stock_config(model, scope, **options):
    mlps = [name for name, _ in model.named_modules() if re.search(r"\.(gate|up|down)_proj$", name)]
    recurrent = [name for name, _ in model.named_modules() if re.search(r"\.in_proj\w*$", name)]
    modules = (ATTENTION + recurrent) * (scope != "mlp-only") + mlps * (scope != "attn-only")
    has_gate = not any(name.endswith("experts.up_proj") for name, _ in model.named_parameters())
    experts = EXPERTS if has_gate else ["experts.up_proj", "experts.down_proj"]
    return LoraConfig(target_modules=modules, target_parameters=experts * (scope != "attn-only") or None, **options)


def stock_model(folder, config):
    """With random B, or half the gradients would be zero."""
    torch.manual_seed(0)
    model = get_peft_model(load_plain(folder), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def randomize_adapters(model):
    """Of a sharded model, in place of a training: all that trains moves, alike at every layout."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and "lora_A" not in name:
            fill_from(parameter, 0.1 * torch.randn(parameter.shape, generator=generator) + ("lora_" not in name))
    return model


def in_stock_layout(steps):
    """Expert e's delta is `B[:, e::E] @ A[e * r : (e + 1) * r]`."""
    for step in steps:
        grads = {}
        for name, grad in step["grads"].items():
            if match := re.fullmatch(r"(.*experts)\.adapters\.(\w+)\.lora_([AB])\.default", name):
                inner = ".base_layer" if match[2].endswith("up_proj") else ""
                name = f"{match[1]}{inner}.lora_{match[3]}.default.weight"
                grad = torch.cat(list(grad)) if match[3] == "A" else torch.stack(list(grad), dim=2).flatten(1)
            grads[name] = grad
        step["grads"] = grads
    return steps
