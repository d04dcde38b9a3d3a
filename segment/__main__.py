"""`python -m segment` is the `segment` command."""

from segment.cli import main

if __name__ == "__main__":
    main(prog_name="segment")
