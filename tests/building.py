"""Building a model, and reading data for one, as the training script does."""

from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import resolve
from moe_parallel.train.data.reader import read_data
from moe_parallel.train.model.trainable import resolve_run


def build_model(folder, dtype, whole=False):
    return build(resolve(ModelSpec(source=Repo(folder), dtype=dtype, with_towers=whole)))


def data_of(options, folder, now, device=None):
    options = options.changed(model_name_or_path=str(folder))
    return read_data(options.data, resolve_run(options).spec, now, device, options.evaluates)
