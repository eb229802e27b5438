"""A tiny vision encoder."""

import torch
from transformers import AutoConfig, AutoModel


def tiny_encoder():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56}
    return AutoModel.from_config(AutoConfig.for_model("dinov2", **sizes))
