"""As much of PyTorch as the backward hook touches."""
