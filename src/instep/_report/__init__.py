"""Result files to pages, diagnoses and traces. Nothing here needs torch or NumPy."""

from instep._report.diagnosis import diagnose, diagnose_ranks
from instep._report.document import write_report
from instep._report.scalars import write_tensorboard
from instep._report.traces import merge_traces

__all__ = ["diagnose", "diagnose_ranks", "merge_traces", "write_report", "write_tensorboard"]
