"""What comes after an export: how to serve it, its model card, and its upload to the hub."""
