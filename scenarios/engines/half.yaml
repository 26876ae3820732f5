# An invented engine: `a100` at half its speed, to stand beside it. It serves 9 requests a second.
version: 1
batching:
  step: 3ms
  step_per_window: 1.2ms
  start: 80ms
