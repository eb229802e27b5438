"""Code that is specific to transformers' models: their wrappers, layers and attention, and building them on meta."""
