"""The fast engine's CPU kernels, written with `instep._jit`."""
