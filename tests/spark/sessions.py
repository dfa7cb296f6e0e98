"""Small Spark sessions on loopback that leave no Java process behind."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

QUICK_JAVA = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"


def environment(folder, address):
    """Spark's workers write under its home, so they get one of links."""
    from pyspark.find_spark_home import _find_spark_home

    for name in ("home", "local", "tmp"):
        (folder / name).mkdir(parents=True)
    for name in ("bin", "jars", "python"):
        (folder / "home" / name).symlink_to(Path(_find_spark_home(), name))
    return {
        "SPARK_HOME": str(folder / "home"),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": address,
        "SPARK_LOCAL_HOSTNAME": address,
        "PYSPARK_PYTHON": sys.executable,
        "TMPDIR": str(folder / "tmp"),
    }


@contextmanager
def session(master, folder, address="127.0.0.1", **settings):
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "OFF",
        "spark.driver.memory": "600m",
        "spark.executor.memory": "600m",
        "spark.driver.extraJavaOptions": QUICK_JAVA,
        "spark.executor.extraJavaOptions": QUICK_JAVA,
        "spark.local.dir": str(folder / "local"),
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.session.timeZone": "UTC",
        **settings,
    }
    with mock.patch.dict(os.environ, environment(folder, address)):
        spark = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    try:
        yield spark
    finally:
        gateway = SparkContext._gateway
        spark.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()
        gateway.proc.wait(60)
        SparkContext._gateway = SparkContext._jvm = None
