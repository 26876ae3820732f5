# An invented engine, shaped like the published figures for Whisper servers on current GPUs: about 70 requests
# a second, a batched encoder that is half of a request's cost, and a soft knee past 100.
version: 1
batching:
  step: 4ms
  step_per_window: 0.3ms
  start: 6.5ms
  max_starts: 8  # windows that one step can start
