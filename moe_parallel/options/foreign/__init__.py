"""Translating the flags and config keys of TRL, transformers, Axolotl and Megatron into our options."""
