"""The entry point that lets `python -m replaytool` run the command line."""

from replaytool.cli import main

if __name__ == "__main__":
    main(prog_name="replaytool")
