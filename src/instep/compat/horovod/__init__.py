"""Horovod's API. Import `torch`, `tensorflow` or `keras` from here, as you would from `horovod`."""
