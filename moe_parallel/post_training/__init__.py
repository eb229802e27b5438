"""The commands `dpo`, `kto`, `grpo` and `distill`: our data, folder and export around TRL's trainers."""
