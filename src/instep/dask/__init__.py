"""K-means, PCA and truncated SVD on Dask arrays and DataFrames, over Dask's own connections."""

from instep._base.extras import require

for _module in ("dask.array", "distributed", "sklearn"):
    require(_module, extra="dask", purpose="instep.dask")

from instep.dask._blobs import make_blobs  # noqa: E402
from instep.dask._decomposition import PCA, TruncatedSVD  # noqa: E402
from instep.dask._kmeans import KMeans  # noqa: E402

__all__ = ["PCA", "KMeans", "TruncatedSVD", "make_blobs"]
