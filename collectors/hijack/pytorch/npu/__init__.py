"""What the PyTorch probe adds for torch_npu, the backend for Ascend."""
