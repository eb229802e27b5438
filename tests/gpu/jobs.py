"""Training and resuming on a GPU."""

import warnings

from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.train.run import run
from tests.train.jobs import write_rows

STEPS, RATE = 4, 3e-3
FP32 = {"load_model_dtype": "float32", "mixed_precision": "no", "experts_backend": "grouped_mm"}


def options_for(job, scratch, **changes):
    """Every step has all the examples, however they are packed."""
    folder, adapter, _ = job
    settings = {"per_device_train_batch_size": 20, "max_seq_length": 32, "max_steps": STEPS, "save_steps": 2}
    settings |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "weight_decay": 0.0}
    paths = {"data_path": (str(write_rows(scratch / "rows")),), "output_dir": str(scratch / "out")}
    return Options.of(model_name_or_path=folder, adapter_name_or_path=adapter, **paths, **settings | changes)


def train_and_resume(options):
    warnings.filterwarnings("error", "--torch_compile failed")
    run(options, device := join_process_group())
    resume = {
        "resume_from_checkpoint": f"{options.output.output_dir}/checkpoint-2",
        "output_dir": f"{options.output.output_dir}2",
    }
    run(options.changed(**resume), device)
