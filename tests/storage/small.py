"""Small workloads, and their files, made in this process."""

from instep._storage.formats import load_format
from instep._storage.formats.content import Content
from instep._storage.stores import open_store
from instep._storage.stores.file_names import GeneratedNames
from instep._storage.stores.reader import Reader
from instep._storage.workloads.configure import configure
from instep._storage.workloads.parameters import PARAMETERS

KEYS = {parameter.name: key for key, parameter in PARAMETERS.items()}
DEFAULTS = {"num_files_train": 4, "record_length": 10_000, "epochs": 1}


def params(folder, **changes):
    return [f"{KEYS[name]}={value}" for name, value in (DEFAULTS | {"data_folder": folder} | changes).items()]


def flags(folder, name="cosmoflow", **changes):
    return ["-w", name, "-g", "h100", "-c", "open", "-p", *params(folder, **changes)]


def workload(folder, name="cosmoflow", **changes):
    return configure(name, "h100", params(folder, **changes), category="open")


def generate(workload):
    store = open_store(workload, workload.data_folder)
    layout = GeneratedNames(workload.num_files_train, workload.num_subfolders_train, workload.format)
    store.make_folders(layout.folders())
    for number in range(layout.files):
        with store.create(layout[number]) as file:
            load_format(workload.format).write(file, Content(workload, number))
    store.discard_unfinished("train")
    return store, layout


def read(store, name, samples, wanted=None, transfer_size=4096, **options):
    """The samples that the format reports, and the source that it read through."""
    source = Reader(store, transfer_size, **options)
    wanted = range(samples) if wanted is None else wanted
    with source.open(name):
        return sum(load_format(name.rpartition(".")[2]).read(source, wanted, samples)), source
