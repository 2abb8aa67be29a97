"""`python -m jaxdrop`."""

from jaxdrop.cli import main

if __name__ == "__main__":
    main()
