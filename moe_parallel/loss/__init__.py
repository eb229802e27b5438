"""The language model's loss with no full logits, and the routers' auxiliary loss."""
