"""What takes an algorithm's gradient steps: PyTorch's autograd, also replayed as a CUDA graph, or the CPU kernels."""
