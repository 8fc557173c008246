"""What run.py runs. Each module has a `SUITE`, and its docstring is the help of its command."""
