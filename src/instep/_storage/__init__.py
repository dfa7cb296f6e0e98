"""The storage benchmark: real reads feed emulated accelerators, as in MLPerf Storage."""
