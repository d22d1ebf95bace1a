"""The ``sparktrain`` command."""
