"""Print the lower bounds that `make setup` installs apart, for test_install.py to run on."""

import tomllib
from pathlib import Path

# Those that need no compiler, and work beside the newest of the rest.
NAMES = ("botocore", "cloudpickle", "filelock", "threadpoolctl", "tqdm", "urllib3")


def pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    bounds = [*project["dependencies"], *project["optional-dependencies"]["s3"]]
    return [bound.replace(">=", "==") for bound in bounds if bound.partition(">=")[0] in NAMES]


if __name__ == "__main__":
    print(*pins())
