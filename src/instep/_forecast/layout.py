"""The names in a run's folder, and the version of its JSON files."""

FORMAT = 1

RESULT = "result.json"
REPORT = "report.html"
WEIGHTS = "weights.safetensors"
INTERVALS = "intervals.safetensors"
SAMPLES = "samples.safetensors"
FORECASTS = "forecasts.json"
TRACE = "trace.json"
CHECKPOINTS = "checkpoint"
