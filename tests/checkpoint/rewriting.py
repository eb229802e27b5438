"""Copies of a model whose stored tensors are changed."""

import shutil

from safetensors.torch import save_file

from tests.releases import edit_json, stored


def rewritten(source, folder, change, dtype="bfloat16"):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {key: tensor.clone() for key, tensor in change(stored(source)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder, "config.json", lambda config: config | {"dtype": dtype})
    return str(folder), tensors
