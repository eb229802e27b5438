"""What the simulated cards pose as. It travels to other processes in an environment variable."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import NamedTuple

GIB = 2**30
_VARIABLE = "SIMULATED_GPU"


class Model(NamedTuple):
    name: str
    major: int
    minor: int
    processors: int
    memory: int


MODELS = {
    "sm80": Model("NVIDIA A100-SXM4-80GB", 8, 0, 108, 80 * GIB),
    "sm89": Model("NVIDIA L40S", 8, 9, 142, 45 * GIB),
    "sm90": Model("NVIDIA H100 80GB HBM3", 9, 0, 132, 80 * GIB),
    "sm100": Model("NVIDIA B200", 10, 0, 148, 179 * GIB),
    "sm120": Model("NVIDIA GeForce RTX 5090", 12, 0, 170, 31 * GIB),
}


@dataclass(frozen=True)
class Card:
    arch: str = "sm90"
    count: int = 1
    memory: int | None = None  # bytes, in place of the model's
    triton: bool = True  # False is a machine on which Triton cannot compile
    marks_unwritten: bool = True  # new memory is filled with NaN, which makes the host provide all of it
    log_folder: str | None = None  # where each rank lists its collectives

    @property
    def model(self):
        return MODELS[self.arch]

    def as_environment(self):
        return {_VARIABLE: json.dumps(dataclasses.asdict(self))}

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[_VARIABLE]))
