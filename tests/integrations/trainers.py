"""Our trainers and the stock ones, on tiny models."""

import contextlib
from unittest import mock

import pytest
import torch.distributed as dist
from peft import PeftModel
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

from moe_parallel import Layout, integrations
from moe_parallel.integrations import MoETrainer, MoETrainerMixin
from tests import tiny_models
from tests.reference import load_plain, make_examples

datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
GLOBAL_BATCH = 8
LORA = {
    "r": 3,
    "target_modules": ["q_proj", "v_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


class WithTheMixin(MoETrainerMixin, trl.DPOTrainer):
    pass


KINDS = {
    "plain": (Trainer, MoETrainer, TrainingArguments),
    "sft": (trl.SFTTrainer, integrations.MoESFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, integrations.MoEDPOTrainer, trl.DPOConfig),
    "mixin": (trl.DPOTrainer, WithTheMixin, trl.DPOConfig),
    "kto": (trl.KTOTrainer, integrations.MoEKTOTrainer, trl.KTOConfig),
}
METRICS = ("loss", "grad_norm", "entropy", "mean_token_accuracy", "logits/chosen")


def rows_for(kind):
    if kind == "plain":
        examples = [example for example in make_examples(33) if example.num_targets]
        return datasets.Dataset.from_list(
            [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in examples]
        )
    answers = ("chosen", "rejected") if kind in ("dpo", "mixin") else ("completion",)
    rows = [{"prompt": f"{n * n} is", **{key: f" {key[0]}{'!' * (n % 5)}" for key in answers}} for n in range(32)]
    if kind == "kto":
        rows = [row | {"label": n % 3 > 0} for n, row in enumerate(rows)]
    return datasets.Dataset.from_list(rows)


def map_in_twos(rows, function, *others, real=datasets.Dataset.map, **options):
    """KTO's KL term pairs each row with another of its own rank's batch. This fixes the pairs at any size of that."""
    return real(rows, function, *others, **options | ({"batch_size": 2} if "batch_size" in options else {}))


def build(kind, model, out, layout=None, stock=False, trainer=None, **changes):
    batches = (layout or Layout()).batch_share(0, dist.get_world_size())[1]
    settings = {"use_cpu": True, "bf16": False, "max_steps": 4, "logging_steps": 1, "save_steps": 2, "report_to": []}
    settings |= {
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "disable_tqdm": True,
    }
    settings |= {"per_device_train_batch_size": GLOBAL_BATCH // 2 // batches, "gradient_accumulation_steps": 2}
    settings |= {"per_device_eval_batch_size": 1} | ({} if kind == "plain" else {"pad_to_multiple_of": None})
    if kind == "kto":  # which needs two rows on each rank
        settings |= {"per_device_train_batch_size": GLOBAL_BATCH // batches, "gradient_accumulation_steps": 1}
        settings |= {"per_device_eval_batch_size": 2, "dataloader_drop_last": True}
    rows, tokenizer = rows_for(kind), tiny_models.tokenizer()
    parts = {
        "train_dataset": rows,
        "eval_dataset": rows.select(range(8 if kind == "kto" else 5)),
        "processing_class": tokenizer,
    }
    parts |= {"data_collator": DataCollatorForSeq2Seq(tokenizer)} if kind == "plain" else {}
    parts |= {"args": KINDS[kind][2](str(out), **settings | changes), **({} if stock else {"layout": layout})}
    with mock.patch.object(datasets.Dataset, "map", map_in_twos) if kind == "kto" else contextlib.nullcontext():
        return KINDS[kind][not stock](model, **parts | (trainer or {}))


def finish(trainer, resume=None):
    trainer.train(resume)
    steps = [[line[key] for key in METRICS if key in line] for line in trainer.state.log_history if "loss" in line]
    result = {"steps": steps, "eval": trainer.evaluate()["eval_loss"]}
    trainer.save_model()
    return result


def run_stock(kind, folder, out, start, **changes):
    model = load_plain(folder)
    if start:
        model = PeftModel.from_pretrained(model, start, is_trainable=True)
    reference = {"ref_model": load_plain(folder)} if kind in ("dpo", "mixin", "kto") and not start else {}
    return finish(build(kind, model, out, stock=True, trainer=reference, **changes))


def saved_weights(folder, out, lora):
    return (PeftModel.from_pretrained(load_plain(folder), out) if lora else load_plain(out)).state_dict()
