# The shape of whisper-tiny, at 2.4 requests a second, to tune the rivals on. The scenarios here are the
# ready ones with their rates scaled by 2.4 / 18 and cut short. A live run stretches them to its own engine.
version: 1
slots:
  count: 1
  fixed: 300ms
  per_token: 5.3ms
