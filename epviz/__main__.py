"""`python -m epviz` is the `epviz` command."""

from epviz.cli import main

if __name__ == "__main__":
    main()
