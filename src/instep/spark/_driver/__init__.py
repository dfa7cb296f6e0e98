"""What runs on Spark's driver: the estimators' shared parts, and the start of a barrier stage."""
