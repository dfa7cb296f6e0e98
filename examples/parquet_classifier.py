"""Train a classifier with a loop of your own on Parquet files that are sorted by label.

python examples/parquet_classifier.py --write data/blobs
instep run -n 2 -- python examples/parquet_classifier.py data/blobs
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import instep
from instep.loader import Loader

CLASSES, WIDTH = 5, 16


def write(folder: Path) -> None:
    """A file for each class, of very different sizes."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for label in range(CLASSES):
        rows = 500 * 2**label
        points = rng.normal(size=WIDTH) + rng.normal(size=(rows, WIDTH))
        features = pa.FixedSizeListArray.from_arrays(points.astype(np.float32).ravel(), WIDTH)
        pq.write_table(pa.table({"features": features, "label": [label] * rows}), folder / f"{label}.parquet")


def train(folder: Path) -> None:
    import torch

    world = instep.init()
    torch.manual_seed(0)
    model = torch.nn.Linear(WIDTH, CLASSES)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    loader = Loader(folder, global_batch_size=256, shuffle=True, targets="label", framework="torch")
    for epoch in range(2):
        counts = torch.zeros(2)
        for inputs, label in loader:
            scores = model(inputs["features"])
            optimizer.zero_grad()
            # Sums over rows, divided by one constant, add up to the same update at any rank count.
            loss = torch.nn.functional.cross_entropy(scores, label, reduction="sum")
            (loss / loader.global_batch_size).backward()
            for name, parameter in model.named_parameters():
                parameter.grad = world.allreduce(parameter.grad, name=name)
            optimizer.step()
            counts += torch.tensor([(scores.argmax(1) == label).sum(), len(label)])
        right, rows = world.allreduce(counts, name="counts").tolist()
        if world.rank == 0:
            print(f"epoch {epoch}: {rows:.0f} rows, accuracy {right / rows:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--write", action="store_true", help="write the data, and do not train")
    args = parser.parse_args()
    (write if args.write else train)(args.folder)
