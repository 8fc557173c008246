"""The folder that `fastdet run` puts first on PYTHONPATH, so that Python runs its `sitecustomize` in every process."""
