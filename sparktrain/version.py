"""The package's version."""

VERSION = "0.4.0"
