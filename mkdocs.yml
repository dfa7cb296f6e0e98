site_name: instep
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options: {show_root_heading: true, show_source: false, inherited_members: true}
nav:
  - index.md
  - Forecasting: [forecasting.md, training.md, backtesting.md, many-series.md, data.md, fields.md, calendars.md, models.md, inference.md, simulate.md]
  - Power grids: [grid.md]
  - Many processes: [ranks.md, launchers.md, troubleshooting.md, gpu.md]
  - Other jobs: [loader.md, spark.md, dask.md, storage.md]
  - Where the time goes: [reports.md, profiling.md, sweeps.md, benchmarks.md]
  - Moving to instep: [from-proxytsprd.md, from-horovod.md, from-merlin.md, from-mlperf-storage.md]
  - Look up: [reference.md, formats.md, limits.md, architecture.md, engine.md]
