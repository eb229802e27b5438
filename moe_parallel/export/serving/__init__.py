"""What comes after an export: the commands that serve it, its model card, and its upload to the hub."""
