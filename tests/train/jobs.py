"""Running the whole training job on ranks that exist already."""

import contextlib
import io
import json
from unittest import mock

from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.planner import flops
from moe_parallel.train.run import run
from tests.reference import make_examples

EXAMPLES = make_examples(20)
EXACT = "--load_model_dtype float32 --mixed_precision no"


def write_rows(path, examples=EXAMPLES):
    rows = [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in examples]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def words_for(folder, data, out, extra):
    return ["--model_name_or_path", str(folder), "--data_path", str(data), "--output_dir", str(out), *extra.split()]


def job(folder, data, out, extra=""):
    return train(words_for(folder, data, out, extra))


def train(argv):
    """Return the JSON lines and the notices."""
    mock.patch.object(flops, "MEASURING_SECONDS", 0.01).start()
    with contextlib.redirect_stdout(io.StringIO()) as lines, contextlib.redirect_stderr(io.StringIO()) as notices:
        run(args.parse(Options, argv), join_process_group(), args.config_files(argv), argv)
    return [json.loads(line) for line in lines.getvalue().splitlines()], notices.getvalue()
