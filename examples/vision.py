"""A module of your own around a vision encoder, a projector and a language model with experts.

    torchrun --nproc_per_node 2 examples/vision.py [MODEL] [--encoder NAME] [--layers 4] [--steps 30]

The projector and LoRA adapters learn, at different rates, to name the shapes that this script draws. Some batches have
no image. The encoder is DINOv2 (Meta, Apache 2.0 licence).
"""

import random
from pathlib import Path
from typing import Any

import fire
import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig
from PIL import Image, ImageDraw
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from moe_parallel import clip_grad_norm_, parallelize, prepare_peft, save_checkpoint, save_pretrained

COLORS, SHAPES, SIZE = ("red", "green", "blue"), ("circle", "square"), 56


class Captioner(nn.Module):
    def __init__(self, encoder: Any, language: Any) -> None:
        super().__init__()
        self.encoder, self.language = encoder.requires_grad_(False), language
        self.projector = nn.Linear(encoder.config.hidden_size, language.config.hidden_size)
        self.marker = nn.Parameter(torch.zeros(language.config.hidden_size))  # says that this is an image

    def forward(self, input_ids: Tensor, pixel_values: Tensor | None = None) -> Tensor:
        """An image takes the place of its row's first token."""
        embeddings = self.language.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            seen = self.projector(self.encoder(pixel_values).pooler_output) + self.marker
            embeddings = torch.cat([seen[:, None], embeddings[:, 1:]], dim=1)
        return self.language(inputs_embeds=embeddings, labels=input_ids, use_cache=False).loss


def draw(color: str, shape: str, chance: random.Random) -> Tensor:
    image, x, y = Image.new("RGB", (SIZE, SIZE), "white"), chance.randrange(20), chance.randrange(20)
    canvas = ImageDraw.Draw(image)
    (canvas.ellipse if shape == "circle" else canvas.rectangle)((x, y, x + 32, y + 32), fill=color)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def make_batch(tokenizer: Any, chance: random.Random) -> dict[str, Tensor]:
    if chance.random() < 0.25:
        return {"input_ids": tokenizer("A: there is no image.", return_tensors="pt").input_ids}
    color, shape = chance.choice(COLORS), chance.choice(SHAPES)
    ids = tokenizer(f"A: a {color} {shape}.", return_tensors="pt").input_ids
    return {"input_ids": ids, "pixel_values": draw(color, shape, chance)[None]}


def main(
    name: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    encoder: str = "facebook/dinov2-small",
    layers: int = 4,
    steps: int = 30,
    output_dir: str = "runs/vision",
) -> None:
    torch.manual_seed(0)
    language = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=layers)
    language = prepare_peft(language, LoraConfig(r=8, target_modules="all-linear"))
    model = parallelize(Captioner(AutoModel.from_pretrained(encoder), language))

    adapters = [parameter for parameter in model.language.parameters() if parameter.requires_grad]
    groups = [{"params": [*model.projector.parameters(), model.marker], "lr": 1e-3}, {"params": adapters, "lr": 3e-3}]
    optimizer = torch.optim.AdamW(groups, foreach=False)  # foreach takes tensors of one mesh alone
    tokenizer, chance, device = AutoTokenizer.from_pretrained(name), random.Random(dist.get_rank()), adapters[0].device
    for step in range(1, steps + 1):
        loss = model(**{key: value.to(device) for key, value in make_batch(tokenizer, chance).items()})
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print({"step": step, "loss": total.item() / dist.get_world_size()})

    save_pretrained(model.language, Path(output_dir, "adapter"))
    save_checkpoint(model, Path(output_dir, "checkpoint"), optimizer=optimizer)  # with the projector
    dist.destroy_process_group()


if __name__ == "__main__":
    fire.Fire(main)
