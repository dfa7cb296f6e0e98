"""Horovod's path to `SparkBackend`."""

from instep.spark._driver.backend import SparkBackend

__all__ = ["SparkBackend"]
