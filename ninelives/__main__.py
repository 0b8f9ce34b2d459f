"""`python -m ninelives` is the `ninelives` command."""

from ninelives.cli.main import main

if __name__ == "__main__":
    main()
