"""Datasets of other libraries: Minari, and npz or HDF5 files. docs/datasets.md has the layouts."""
