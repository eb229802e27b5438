"""One command line, run by TRL's own script on one process and by us on two ranks."""

import contextlib
import io
import json
import os
from unittest import mock

import pytest

from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.train.run import run
from tests import tiny_models
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_ranks

TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<turn>assistant: {% endif %}"
# It sets all that differs by default. A step is all the examples, so that the two orders make the same batches.
COMMON = """--assistant_only_loss false --router_aux_loss_coef 0 --max_length 40 --dtype float32 --bf16 false
--num_train_epochs 6 --learning_rate 1e-2 --weight_decay 0.1 --adam_beta2 0.9 --warmup_steps 0.3 --logging_steps 1
--lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs {"min_lr_rate":0.1} --gradient_accumulation_steps 2
--report_to none --save_strategy no --eval_strategy epoch --eval_on_start --use_cpu --gradient_checkpointing false"""
LORA = "--use_peft --lora_r 4 --lora_alpha 32 --lora_dropout 0 --lora_target_modules q_proj v_proj o_proj"


def by_trl(argv, start):
    import trl
    from trl.scripts import sft

    class Recording(trl.SFTTrainer):
        def train(self, **options):
            if hasattr(self.model, "peft_config"):
                self.model.save_pretrained(start)  # the adapter's random start
            super().train(**options)
            history.extend(self.state.log_history)

    history = []
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    with mock.patch.object(trl, "SFTTrainer", Recording), contextlib.redirect_stdout(io.StringIO()):
        sft.main(*sft.make_parser().parse_args_and_config(argv))
    return history


def by_us(argv):
    with contextlib.redirect_stdout(io.StringIO()) as lines:
        run(args.parse(Options, argv), join_process_group())
    return list(map(json.loads, lines.getvalue().splitlines()))


@pytest.mark.parametrize("lora", [slow("", id="full"), pytest.param(LORA, id="LoRA")])
def test_the_same_rates_losses_and_accuracy(tmp_path, lora):
    pytest.importorskip("trl")
    model = tiny_models.save(tiny_models.build("qwen3", moe_intermediate_size=12), tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(TEMPLATE)
    (data := tmp_path / "data").mkdir()
    write(data / "train.jsonl", [chat(f"u:{n} + {n}?", "a:" + "It is " * n + f"{2 * n}.") for n in range(8)])
    write(data / "test.jsonl", [chat(f"u:{n} + {n}?", f"a:It is {2 * n}.") for n in range(10, 14)])
    argv = f"{COMMON} {lora} --model_name_or_path {model} --dataset_name {data}".split()

    whole = ["--per_device_train_batch_size", "4", "--output_dir", str(tmp_path / "trl")]
    [theirs] = on_ranks(1, by_trl, [*argv, *whole], tmp_path / "start", end=False)
    half = ["--per_device_train_batch_size", "2", "--output_dir", str(tmp_path / "ours")]
    ours = on_ranks(2, by_us, [*argv, *half, *(["--adapter_name_or_path", str(tmp_path / "start")] if lora else [])])[0]
    for key in ("learning_rate", "loss", "grad_norm", "eval_loss", "eval_mean_token_accuracy"):
        expected = [float(line[key]) for line in theirs if key in line]
        assert len(expected) == 6 + key.startswith("eval")
        assert [line[key] for line in ours if key in line] == pytest.approx(expected, rel=2e-4), key
