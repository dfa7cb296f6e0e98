"""The fast engine on CUDA devices. It has not run on one, so it is used only with INSTEP_GPU_ENGINE=1."""
