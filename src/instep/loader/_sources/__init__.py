"""Where rows come from: Parquet files, down to their pages, and tables in memory."""
