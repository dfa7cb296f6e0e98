"""How the files here were made: `python write.py`, under pyarrow 1.0.1 and under 11.0.0.

Their version 2 pages split rows of lists, and give the number of values as the number of rows.
Those of 1.0.1 are also compressed while their headers say that they are not.
"""

import pyarrow as pa
import pyarrow.parquet as pq

ROWS = range(300)
COLUMNS = {
    "id": list(ROWS),
    "ragged": [None if row % 11 == 3 else [row] * (2500 if row == 50 else row % 23) for row in ROWS],
    "even": [[row + 0.5] * 7 for row in ROWS],
    "nested": [[[str(row)] * (1 + row % 5)] * (row % 7) for row in ROWS],
}

if __name__ == "__main__":
    options = {"data_page_version": "2.0", "data_page_size": 60, "compression": "zstd"}
    pq.write_table(
        pa.table(COLUMNS), f"pyarrow-{pa.__version__}.parquet", use_dictionary=["nested"], **options
    )
