"""Experts over ranks: finding them, placing them, and sending tokens to them."""
