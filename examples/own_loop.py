"""Expert parallelism in a loop of your own: one call to `shard_moe`, and stock torch for all the rest.

    torchrun --nproc_per_node 2 examples/own_loop.py [MODEL]

It trains the first two layers of the model on a few sentences.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from moe_parallel import save_pretrained, shard_moe


def build(name: str, ep_size: int | None = None, **config: Any) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **config), dtype=torch.float32)
    mesh = shard_moe(model, checkpoint_name_or_path=name, ep_size=ep_size)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model.train()


def accumulate_gradients(model: Any, batches: list[dict[str, Tensor]]) -> Tensor:
    """Add the gradient of the mean loss over the targets of all ranks and batches, and return that loss."""
    batches = [{name: tensor.to(model.device) for name, tensor in batch.items()} for batch in batches]
    targets = torch.stack([(batch["labels"][:, 1:] != -100).sum() for batch in batches]).sum()
    dist.all_reduce(targets)
    total = torch.zeros((), device=model.device)
    for batch in batches:
        share = model(**batch, num_items_in_batch=targets, use_cache=False).loss
        # Gradients are averaged over the ranks, as under DDP and FSDP, and these shares are to be summed.
        (share * dist.get_world_size()).backward()
        total += share.detach()
    dist.all_reduce(total)
    return total


def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    model = build(name, num_hidden_layers=2)
    tokenizer = AutoTokenizer.from_pretrained(name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(5):
        texts = [f"Rank {dist.get_rank()} sends token {number} to its experts." for number in range(2)]
        rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        loss = accumulate_gradients(model, [{"input_ids": row, "labels": row} for row in rows])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}: loss {loss:.4f}")
    save_pretrained(model, "runs/own_loop")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
