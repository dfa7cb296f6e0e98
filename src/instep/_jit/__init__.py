"""Kernels are Python functions that write LLVM instructions. They are compiled for this CPU, and cached."""
