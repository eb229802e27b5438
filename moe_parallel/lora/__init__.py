"""LoRA through PEFT: a config's targets, the adapters' initialization, and reading an adapter of any form."""
