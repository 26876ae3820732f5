# Measures the engine's speed, by which the other scenarios here are stretched.
version: 1
engine: tiny.yaml
load:
  - {requests: 12, rate: 100}
