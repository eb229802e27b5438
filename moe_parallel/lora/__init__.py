"""LoRA through PEFT: a config's targets, the adapters' initialization, their stored format, and merging."""
