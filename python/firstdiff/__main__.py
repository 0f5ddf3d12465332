"""`python -m firstdiff` is the `firstdiff` command."""

from ._command import main

if __name__ == "__main__":
    main()
