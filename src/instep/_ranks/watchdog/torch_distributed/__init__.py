"""The watchdog for scripts that use torch.distributed and know nothing of instep.

`in_rank` writes every call to shared memory. On that host the `reader` passes the new ones on. Beside the
supervisor the `ledger` lines them up by group, and the `judge` finds who differs or is missing.
"""
