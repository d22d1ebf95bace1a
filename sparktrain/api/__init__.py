"""The public entry points. This is the only layer that knows all those below it."""
