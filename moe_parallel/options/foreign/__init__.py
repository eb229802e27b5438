"""The flags and keys of TRL, transformers, Axolotl and Megatron, read as ours."""
