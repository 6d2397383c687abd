"""The version of this release of replaytool, which is also `replaytool.__version__`."""

VERSION = "0.3.0"
