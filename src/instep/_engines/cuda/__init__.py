"""The fast engine on CUDA devices. It has not run on one, so it is used only where it is asked for."""
