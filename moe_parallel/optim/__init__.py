"""AdamW, parameter groups, gradient clipping and the loss scaler, for parameters on any meshes."""
