"""The watchdog. It runs outside the ranks, so that it outlives them, and loads neither torch nor NumPy.

On each host a `Reporter` reads the status page and the process table. One `Supervisor` hears them all over
`Link`s, asks the `Judge` whether the job has failed, and words the failure. Under instep's launcher these
live in the launcher and its host agents; under any other, in a sidecar process on each host.
"""
