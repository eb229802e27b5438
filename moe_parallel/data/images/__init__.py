"""From the images that a row names to their tokens and pixels."""
