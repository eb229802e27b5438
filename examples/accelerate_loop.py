"""Expert parallelism in an accelerate loop. It trains the first two layers of a model, and then generates.

torchrun --nproc_per_node 2 examples/accelerate_loop.py [MODEL]

On GPUs, `accelerate launch --num_processes 2` does the same.
"""

import fire
import torch
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

from moe_parallel import save_pretrained, shard_moe
from moe_parallel.integrations import prepare_model


def main(name: str = "ibm-granite/granite-3.1-1b-a400m-instruct", output_dir: str = "runs/accelerate_loop") -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.accelerator.is_available())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=2).train()
    mesh = shard_moe(model)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model = prepare_model(accelerator, model)  # and not accelerator.prepare(model), which would wrap it in DDP

    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = [tokenizer(f"Token {n} goes to its experts.", return_tensors="pt").input_ids[0] for n in range(10, 34)]
    loader = DataLoader(rows, batch_size=1)  # type: ignore[arg-type, var-annotated]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, len(loader) // 2)
    loader, optimizer, scheduler = accelerator.prepare(loader, optimizer, scheduler)

    for ids in loader:
        with accelerator.accumulate(model):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                accelerator.print({"loss": accelerator.gather(loss.detach()).mean().item(), "grad_norm": norm.item()})
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

    prompt = tokenizer("Token 7 goes", return_tensors="pt").to(accelerator.device)
    accelerator.print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=4)[0]))
    save_pretrained(model, output_dir)
    accelerator.end_training()


if __name__ == "__main__":
    fire.Fire(main)
