"""`python -m asyncdflash`."""

from asyncdflash.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
