"""The CPU kernels of the fast engine: written in Python, compiled by LLVM for this CPU, and cached."""
