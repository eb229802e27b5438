"""Tiny releases that NVIDIA's ModelOpt writes. It patches transformers, so call this in a process of its own."""

from unittest import mock

import torch

from tests import tiny_models
from tests.reference import load_plain

RECIPES = {
    "nvfp4": "NVFP4_DEFAULT_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "fp8 by channel": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "fp8 by block": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "mxfp8": "MXFP8_DEFAULT_CFG",
    "mxfp4": "MXFP4_DEFAULT_CFG",
}


def write_release(source, folder, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer

    # Simulating most of these formats takes a GPU. Calibrating and writing them does not.
    mock.patch.object(TensorQuantizer, "_fake_quantize", lambda self, inputs: inputs).start()
    model = load_plain(source).to(torch.bfloat16)
    tokens = torch.randint(model.config.vocab_size, (8, 32), generator=torch.Generator().manual_seed(0))
    quantization.quantize(model, getattr(quantization, RECIPES[recipe]), lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    tiny_models.tokenizer().save_pretrained(folder)
