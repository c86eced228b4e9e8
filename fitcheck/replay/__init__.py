"""The Tape, and the model of PyTorch's CUDA allocator that replays it. Plain Python."""
