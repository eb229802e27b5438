"""The expert MLP of a mixture-of-experts layer on one device. This package depends on no ranks and no transformers."""

from moe_kernels.activations import ACTIVATIONS, name_activation
from moe_kernels.choice import BACKEND_NAMES, BackendUnavailableError, choose_backend
from moe_kernels.interface import Experts, ExpertShapes, LoRA, Projection
from moe_kernels.op import expert_mlp
from moe_kernels.quantized import QuantizedWeight, WeightFormat
from moe_kernels.reference import reference_mlp

__all__ = [
    "ACTIVATIONS",
    "BACKEND_NAMES",
    "BackendUnavailableError",
    "ExpertShapes",
    "Experts",
    "LoRA",
    "Projection",
    "QuantizedWeight",
    "WeightFormat",
    "choose_backend",
    "expert_mlp",
    "name_activation",
    "reference_mlp",
]
