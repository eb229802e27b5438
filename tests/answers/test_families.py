"""Every family answers a batch of prompts of different lengths as plain transformers answers each alone."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import CONFIG_MAPPING

from moe_parallel import Layout, load_model
from moe_parallel.answers.generate import Generator, Prompt, Sampling
from moe_parallel.models.moe.find import find_experts, unsupported_reason
from moe_parallel.models.shrink import FEW_HEADS_AND_EXPERTS, shrunk
from moe_parallel.verify.run import save_random_model
from tests.families import SETTINGS, find_families
from tests.ranks import on_ranks
from tests.reference import load_plain

QUICK = ("deepseek_v4", "mixtral")
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 50.0, "rope_theta": 10.0, "original_max_position_embeddings": 16}
OWN_SETTINGS = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},  # transformers cannot generate with no attention
    "llama4_text": {"floor_scale": 16, "attn_scale": 5.0},
    "mixtral": {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 16, "head_dim": 16},
}
LENGTHS = (41, 3, 17, 30, 17, 8, 22)


class Numbers:
    """A tokenizer that spells each token as its id."""

    chat_template = eos_token_id = None

    def decode(self, tokens, **options):
        return str(tokens)


def answers_of(folder):
    warnings.simplefilter("ignore")
    plain = load_plain(folder).eval()
    random = np.random.default_rng(0)
    prompts = [random.integers(4, 60, length) for length in LENGTHS]
    expected = []
    for prompt in prompts:
        ids = torch.tensor(prompt)[None]
        plain(ids[:, :2], use_cache=False)  # dynamic RoPE would keep the scale of an earlier, longer prompt
        settings = {"max_new_tokens": 5, "do_sample": False, "use_cache": True, "eos_token_id": None}
        expected.append(plain.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist())
    layout = Layout(expert=1 if any(map(unsupported_reason, find_experts(plain).values())) else 2)
    model = load_model(folder, layout, dtype=torch.float32).eval()
    generator = Generator(model, Numbers(), None, Sampling(max_new_tokens=5))
    with mock.patch.object(Generator, "stop_tokens", return_value=[]):
        return [answer.text for answer in generator.answer_all(list(map(Prompt, prompts)))], list(map(str, expected))


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in find_families()]
)
def test_a_batch_gets_the_answers_of_its_prompts_alone(name, tmp_path):
    config = shrunk(CONFIG_MAPPING[name](**(SETTINGS | OWN_SETTINGS).get(name, {})), FEW_HEADS_AND_EXPERTS)
    save_random_model(config, tmp_path, torch.float32)
    for actual, expected in on_ranks(2, answers_of, tmp_path):
        assert actual == expected


def operations_of_the_head(folder):
    model = load_model(folder).eval().requires_grad_(False)
    ids = torch.arange(4, 28).view(3, 8)
    with FlopCounterMode(display=False) as counter:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    [counts] = [counts for name, counts in counter.get_flop_counts().items() if name.endswith("lm_head")]
    return sorted(map(str, counts))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_head_takes_all_prompts_in_one_matmul(saved, ranks):
    assert on_ranks(ranks, operations_of_the_head, saved("mixtral"))[0] == ["aten.mm"]
