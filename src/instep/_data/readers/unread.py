"""Formats that instep knows and does not read, so that each is named and none is taken for text."""

import re

from instep._base.errors import InputError
from instep._data.sources.files import Source

_AS_TABLE = "Save it as CSV or Parquet"
_AS_NETCDF = "Convert it to NetCDF"
_UNPACK = "Unpack it first"
# What the content starts with, or else the suffixes; what it is; and what to do.
_FORMATS: tuple[tuple[bytes | tuple[str, ...], str, str], ...] = (
    (rb"\x80[\x02-\x05]", "a Python pickle, which can run code and is never loaded", _AS_TABLE),
    (
        (".pkl", ".pickle", ".joblib", ".pt", ".pth"),
        "pickled, which can run code and is never loaded",
        _AS_TABLE,
    ),
    (rb"SQLite format 3\0", "an SQLite database", "Export a table as CSV, or pass a query's frame"),
    (rb".{8}DUCK", "a DuckDB database", "Export a table as Parquet"),
    (rb"Obj\x01", "Avro", _AS_TABLE),
    (rb"ORC[\0-\x1f]", "ORC", _AS_TABLE),
    (rb"FEA1", "Feather version 1", _AS_TABLE),
    (rb"\xff\xff\xff\xff..\0\0", "an Arrow stream", "Save it as an Arrow file or as Parquet"),
    (rb"RD[AX][23]\n|X\n\0\0\0[\x02\x03]", "R's own data", _AS_TABLE),
    (rb"<stata_dta>", "Stata's data", _AS_TABLE),
    (rb"\$FL[23]@", "SPSS's data", _AS_TABLE),
    ((".sas7bdat", ".xpt"), "SAS's data", _AS_TABLE),
    ((".ods",), "an OpenDocument spreadsheet", "Save it as .xlsx or CSV"),
    ((".xlsb", ".numbers"), "a spreadsheet in its maker's binary format", "Save it as .xlsx or CSV"),
    ((".arff",), "Weka's ARFF", _AS_TABLE),
    (rb"(?i)(\s*#[^\n]*\n)*\s*@problemname", "sktime's .ts", _AS_TABLE),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
        "a web page",
        "If a download failed, fetch the data again",
    ),
    (rb"(\xef\xbb\xbf)?\s*<\?xml", "XML", _AS_TABLE),
    (rb"%PDF-", "a PDF", _AS_TABLE),
    (rb"version https://git-lfs", "a Git LFS pointer, and not the data", "Run git lfs pull"),
    (rb"\x89PNG|\xff\xd8\xff", "a picture", "Give the numbers behind it"),
    (rb"II[*+]\0|MM\0[*+]", "TIFF or GeoTIFF", _AS_NETCDF),
    (rb"\x0e\x03\x13\x01", "HDF4", _AS_NETCDF),
    (rb"BUFR...[\x02-\x04]", "BUFR", _AS_NETCDF),
    (rb"netcdf [^\n]* \{\s", "CDL, the text of a NetCDF file", "Convert it with ncgen"),
    (rb"TDSm", "LabVIEW's TDMS", _AS_TABLE),
    (rb"MDF     |UnFinMF ", "ASAM's MDF", _AS_TABLE),
    (rb'"TOB[123]"', "a Campbell logger's binary table", "Convert it to TOA5"),
    (rb"RIFF....WAVE", "WAV audio", "Save its samples as .npy"),
    ((".edf", ".bdf"), "a biosignal record", _AS_TABLE),
    ((".mseed", ".miniseed", ".sac"), "a seismogram", _AS_TABLE),
    ((".pqd", ".pqdif"), "PQDIF", "Export it as COMTRADE or CSV"),
    (
        rb"[A-Z]{2}\w{9}\d{6}[A-Z]\w{3}[ \d-]{5}.{3}[ \d-]{5}",
        "GHCN-Daily's .dly",
        "Download the station as CSV",
    ),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"7z\xbc\xaf|Rar!\x1a", "a 7-Zip or RAR archive", _UNPACK),
)


def refuse_known(source: Source) -> None:
    for sign, what, remedy in _FORMATS:
        if source.suffix in sign if isinstance(sign, tuple) else re.match(sign, source.head, re.DOTALL):
            raise InputError(f"{source} is {what}. instep does not read it. {remedy}.")
