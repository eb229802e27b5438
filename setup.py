from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="moe_parallel",
    version="0.1.0",
    description="Fine-tune Hugging Face mixture-of-experts models with expert parallelism and FSDP2",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=find_packages(include=["moe_parallel*"]) + find_packages("kernels"),
    package_dir={"moe_parallel": "moe_parallel", "moe_kernels": "kernels/moe_kernels"},
    package_data={"moe_parallel": ["py.typed", "data/sample.jsonl"], "moe_kernels": ["py.typed"]},
    install_requires=[
        "torch>=2.11",
        "transformers>=5.17",
        "accelerate",
        "peft>=0.19",
        "safetensors",
        "huggingface_hub",
        "datasets>=4",
        "pyarrow",
        "xxhash",
        "fire",
        "jinja2",
        "numpy",
        "psutil",
        "pyyaml",
        "tqdm",
    ],
    extras_require={
        "triton": ["triton"],
        "megablocks": ["stanford-stk"],
        "dev": [
            "triton",
            "stanford-stk",
            "pytest",
            "pytest-xdist",
            "ruff",
            "mypy",
            "types-psutil",
            "types-PyYAML",
            "types-tqdm",
        ],
    },
    entry_points={"console_scripts": ["moe-parallel = moe_parallel.cli:main"]},
)
