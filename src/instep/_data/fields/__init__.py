"""Gridded and station data by the CF conventions, as NetCDF, Zarr, GRIB and xarray hold it."""
