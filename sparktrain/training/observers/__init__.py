"""Code and records that watch a fit: hooks, listeners, callbacks, stats and progress."""
