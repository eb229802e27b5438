import functools
import gc
import os
import tempfile

import pytest
import torch

from tests.interpreter import speed_up_interpreter
from tests.paths import ROOT

os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *filter(None, [os.getenv("PYTHONPATH")])])
# A fork server that had asked CUDA itself whether there is a GPU could start no rank on one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    speed_up_interpreter()
else:
    # CUDA reads CUDA_VISIBLE_DEVICES once, and must not do so in a test that hides the cards from its commands.
    torch.cuda.init()
# The models are tiny, and threads that spin while they wait crawl when the cores are shared.
torch.set_num_threads(1)


def pytest_configure(config):
    caches = tempfile.TemporaryDirectory()
    config.add_cleanup(caches.cleanup)
    os.environ.update(MOE_PARALLEL_CACHE=caches.name, HF_DATASETS_CACHE=caches.name, HF_MODULES_CACHE=caches.name)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    # Otherwise each full garbage collection would visit the million objects of the imported libraries.
    gc.freeze()


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(name, **config)` is the folder of a tiny model. Qwen's come in many files, and the others in one."""
    from tests import tiny_models

    @functools.cache
    def saved(name, **overrides):
        size = "20KB" if name.startswith("qwen") else "1GB"
        return tiny_models.save(
            tiny_models.build(name, **overrides), tmp_path_factory.mktemp(name), max_shard_size=size
        )

    return saved


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`release(name)` is the folder of a tiny model in its release's layout, with side files."""
    from tests.releases import save_release

    return functools.cache(lambda name: save_release(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def case(saved, tmp_path_factory):
    """A model's job, and its steps under plain transformers or PEFT."""
    from peft import LoraConfig

    from tests.lora.stock import stock_config, stock_model
    from tests.reference import load_plain, reference_steps
    from tests.steps import EXAMPLES, ROWS_PER_STEP

    @functools.cache
    def case(name, **config):
        folder, adapter = saved(name.rstrip("+*"), **config), None
        model = load_plain(folder)
        if "+" in name:
            everything = LoraConfig(target_modules="all-linear", r=3)
            dense = name.startswith(("dense", "capped"))
            model = stock_model(folder, everything if dense else stock_config(model, "all", r=3))
            model.save_pretrained(adapter := str(tmp_path_factory.mktemp("adapter")))
        return (folder, adapter, "*" not in name), reference_steps(model, EXAMPLES, ROWS_PER_STEP)

    return case


@pytest.fixture(scope="session")
def quantized_release(saved, tmp_path_factory):
    """The job of a kind of release, or of "to nf4" or "to fp8", with no adapter of its own."""
    from tests.quantized_releases import WIDE, QuantizedJob, make_release, make_twin

    @functools.cache
    def quantized_release(kind, family=None):
        method, folder = kind.removeprefix("to "), tmp_path_factory.mktemp("quantized")
        source = saved(family or ("gpt_oss" if kind == "gpt-oss" else "mixtral"), **WIDE, initializer_range=0.08)
        if kind.startswith("to "):
            return QuantizedJob(source, make_twin(source, folder / "twin", method), None, method)
        return QuantizedJob(*make_release(source, folder, kind), None, "auto")

    return quantized_release


@pytest.fixture(scope="session")
def quantized_case(quantized_release, tmp_path_factory):
    """Such a job with an adapter, and plain PEFT's steps on its twin in floats."""
    from tests.lora.stock import stock_config, stock_model
    from tests.reference import load_plain, reference_steps
    from tests.steps import EXAMPLES, ROWS_PER_STEP

    @functools.cache
    def quantized_case(*kind):
        job = quantized_release(*kind)._replace(adapter=str(tmp_path_factory.mktemp("adapter")))
        model = stock_model(job.twin, stock_config(load_plain(job.twin), "all", r=3))
        model.save_pretrained(job.adapter)
        return job, reference_steps(model, EXAMPLES, ROWS_PER_STEP)

    return quantized_case


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """`vision_model(family)` is the folder of a tiny model that reads images."""
    pytest.importorskip("trl")  # which has the chat templates
    from tests.vision_models import save_vision_model

    return functools.cache(lambda family: save_vision_model(family, tmp_path_factory.mktemp(family)))
