"""The names of a data set's files, as DLIO gives them, and finding them in a store."""

import logging
import re
from dataclasses import dataclass

from instep._base.errors import InputError, listing
from instep._storage.stores.contract import Store
from instep._storage.stores.errors import explaining
from instep._storage.workloads.parameters import Workload

log = logging.getLogger(__name__)

_GENERATED = re.compile(r"train/(?:(\d+)/)?img_\d+_of_(\d+)\.\w+")
_FILES_TO_WEIGH = 200


@dataclass(frozen=True)
class GeneratedNames:
    """Generated names are computed, so that a rank's memory does not grow with the data set."""

    files: int
    subfolders: int
    extension: str

    def folders(self) -> list[str]:
        if self.subfolders < 2:
            return ["train"]
        return [self._folder(number) for number in range(self.subfolders)]

    def pattern(self) -> str:
        return rf"train/(\d+/)?img_\d+_of_{self.files}\.{self.extension}"

    def _folder(self, number: int) -> str:
        if self.subfolders < 2:
            return "train"
        return f"train/{number % self.subfolders:0{len(str(self.subfolders))}}"

    def __getitem__(self, number: int) -> str:
        digits = len(str(self.files))
        return f"{self._folder(number)}/img_{number:0{digits}}_of_{self.files}.{self.extension}"


Names = GeneratedNames | tuple[str, ...]


def find_files(store: Store, workload: Workload) -> Names:
    """The first `num_files_train` files: of one generated set if there is a whole one, else by name."""
    needed = workload.num_files_train
    with explaining(store, "train", "listed"):
        everything = [name for name in store.names("train") if "/." not in name]
    present = {name for name in everything if name.endswith(f".{workload.format}")}
    if len(present) < needed:
        others = sorted({name.rpartition(".")[2] for name in everything if "." in name} - {workload.format})
        raise InputError(
            f"{store.locate('train')} holds {len(present)} {workload.format} files, and "
            f"dataset.num_files_train is {needed}. "
            + (f"It has files of another kind: {listing(others)}. " if others else "")
            + "Run `instep storage datagen` with the same parameters, or ask for fewer files."
        )
    if len(present) > needed:
        log.warning("%s holds %d files, of which %d are used.", store.locate("train"), len(present), needed)
    matches = [match for match in map(_GENERATED.fullmatch, present) if match]
    subfolders = {workload.num_subfolders_train, len({match[1] for match in matches})}
    for total in sorted({int(match[2]) for match in matches}):
        for layout in (GeneratedNames(total, count, workload.format) for count in subfolders):
            if total >= needed and all(layout[number] in present for number in range(needed)):
                return layout
    return tuple(sorted(present, key=lambda name: (name.rpartition("/")[2], name))[:needed])


def mean_file_bytes(store: Store, names: Names, files: int) -> float:
    """From a few files only: asking for every size would be slow, and would warm the metadata cache."""
    sizes = []
    for number in range(0, files, -(-files // _FILES_TO_WEIGH)):
        with explaining(store, names[number], "read"):
            sizes.append(store.size(names[number]))
    return sum(sizes) / len(sizes)
