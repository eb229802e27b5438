"""LoRA through PEFT: what a config names, putting adapters there, and their starting values."""
