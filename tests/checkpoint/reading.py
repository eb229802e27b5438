"""Reading an export back with plain transformers and safetensors."""

from transformers import AutoModelForCausalLM


def load_strictly(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return model
