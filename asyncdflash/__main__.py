"""`python -m asyncdflash`."""

from asyncdflash.cli import script

if __name__ == "__main__":
    script()
