"""Converting the images that a row names to tokens and pixels."""
