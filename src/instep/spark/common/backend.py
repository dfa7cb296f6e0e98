"""Horovod's path to `SparkBackend`."""

from instep.spark._backend import SparkBackend

__all__ = ["SparkBackend"]
