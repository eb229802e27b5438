"""On a GPU a family's norms and RoPE are fused, with the same results. What does anything else is left as it is."""

import copy
import sys

import pytest
import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.glm4_moe import modeling_glm4_moe
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

from moe_parallel.apply import apply_fused_kernels
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.models.fused import rotary
from moe_parallel.models.fused.norms import RMSNormSpec, rms_norm_spec
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, shrunk
from tests import families, tiny_models
from tests.ranks import on_gpus


class ClampingRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x).clamp(-1, 1)


class GatedRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x, gate=None):
        return super().forward(x) * gate.float()


class OutsideEpsRMSNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


def test_a_norm_is_recognized_by_its_values():
    with torch.device("meta"):
        assert rms_norm_spec(modeling_llama.LlamaRMSNorm(16, 1e-5)) == RMSNormSpec(1e-5, adds_one=False)
        assert rms_norm_spec(Gemma2RMSNorm(16, 1e-6)) == RMSNormSpec(1e-6, adds_one=True)
    others = [nn.LayerNorm(16), ClampingRMSNorm(16), GatedRMSNorm(16), OutsideEpsRMSNorm(16)]
    assert list(map(rms_norm_spec, others)) == [None] * 4


@pytest.mark.parametrize(
    ("family", "columns", "repeats"),
    [(modeling_llama, 16, 1), (modeling_gpt_oss, 8, 2), (modeling_glm4_moe, 8, 1), (modeling_cohere, 16, None)],
    ids=["whole", "half tables", "partial", "interleaved"],
)
def test_rope_is_recognized_by_its_values(family, columns, repeats):
    assert rotary._repeats(family.apply_rotary_pos_emb, 16, columns) == repeats


def gradients(model):
    ids = torch.arange(2, 26, device=model.device).view(2, 12)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
    grads = {name: parameter.grad.cpu() for name, parameter in model.named_parameters() if parameter.grad is not None}
    return grads | {"loss": loss.detach().cpu()}, {event.name for event in profile.events()}


def fused_beside_plain(plain):
    """Return whether the norms were fused, and whether RoPE was."""
    plain.eval().set_experts_implementation("eager")
    source = sys.modules[type(plain).__module__]
    model, own = copy.deepcopy(plain).cuda(), getattr(source, "apply_rotary_pos_emb", None)
    apply_fused_kernels(model, join_process_group())
    (found, operators), (expected, _) = gradients(model), gradients(plain)
    floor = 1e-5 * max(value.norm() for value in expected.values())
    assert found.keys() == expected.keys()
    assert [n for n, right in expected.items() if not (found[n] - right).norm() <= 2e-3 * right.norm() + floor] == []
    assert getattr(source, "apply_rotary_pos_emb", None) is own
    return "aten::_fused_rms_norm" in operators, "_Rotate" in operators


def tiny_families():
    names = ("qwen3", "capped", "gpt_oss", "llama4")
    return {name: fused_beside_plain(tiny_models.build(name)) for name in names}


@pytest.mark.gpu
def test_fused_layers_give_the_familys_own_gradients():
    both = (True, True)
    assert on_gpus(1, tiny_families)[0] == {"qwen3": both, "capped": both, "gpt_oss": both, "llama4": (True, False)}


def family(name):
    torch.manual_seed(0)
    config = shrunk(CONFIG_MAPPING[name](**families.SETTINGS.get(name, {})), FEW_HEADS_AND_EXPERTS)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
    return fused_beside_plain(model)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("name", families.find_families())
def test_every_family_keeps_its_gradients(name):
    on_gpus(1, family, name)
