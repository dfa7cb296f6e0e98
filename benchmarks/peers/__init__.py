"""The jobs of Horovod, Spark ML, dask-ml and MLPerf Storage, each beside the original."""
