"""Looks inside torch.compile. It only reads what PyTorch has worked out, and leaves nothing where a cache would."""
