"""Fit a PyTorch classifier on Spark, and save it: python examples/spark_digits.py

The digits are scikit-learn's, from the UCI repository (Alpaydin and Kaynak).
"""

import os
import sys
import tempfile

import torch
from pyspark.ml.functions import vector_to_array
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

from instep.spark import TorchEstimator, TorchModel


def main(spark):
    images, labels = load_digits(return_X_y=True)
    rows = [(Vectors.dense(image / 16), int(label)) for image, label in zip(images, labels, strict=True)]
    train, test = spark.createDataFrame(rows, ["features", "label"]).randomSplit([0.8, 0.2], seed=0)

    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Conv2d(1, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(16 * 6 * 6, 10)
    )
    estimator = TorchEstimator(
        num_proc=2,
        model=net,
        optimizer=torch.optim.Adam(net.parameters(), lr=0.01),
        loss=torch.nn.CrossEntropyLoss(),
        feature_cols=["features"],
        input_shapes=[[-1, 1, 8, 8]],
        label_cols=["label"],
        global_batch_size=64,
        epochs=6,
        validation=0.1,
    )
    fitted = estimator.fit(train).setOutputCols(["scores"])

    with tempfile.TemporaryDirectory() as folder:
        fitted.save(f"file://{folder}/model")
        loaded = TorchModel.load(f"file://{folder}/model")
    scored = loaded.transform(test).withColumn("scores", vector_to_array("scores"))
    accuracy = scored.selectExpr("avg(int(scores[label] = array_max(scores)))").first()[0]
    print(f"{accuracy:.1%} of held-out digits are read correctly")


if __name__ == "__main__":
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    with SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate() as session:
        main(session)
