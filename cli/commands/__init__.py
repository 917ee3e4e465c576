"""One module for each command, with a `run(args)`. `main.py` imports it on demand."""
