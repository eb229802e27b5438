"""Examples, and models with unusual heads."""

import torch
from peft import LoraConfig, get_peft_model

from tests import tiny_models
from tests.reference import make_examples

EXAMPLES = make_examples(5)


def adapted_head():
    return get_peft_model(tiny_models.build("dense"), LoraConfig(target_modules=["lm_head"], init_lora_weights=False))


def biased_head():
    model = tiny_models.build("dense")
    model.lm_head.bias = torch.nn.Parameter(torch.randn(tiny_models.VOCAB))
    return model
