# A burst beyond the large model, beside a small one that has requests of its own.
version: 1
engine: a100
models:
  small: {engine: half}
policy:
  models:
    - {name: large, overflow: {to: small}}
    - {name: small}
  objectives:
    - {name: commands, match: {max_audio: 5s}, percentile: 95, within: 2s}
    - {name: everything, percentile: 99, within: 10s}
load:
  - {for: 40s, rate: 12, models: {large: 10, small: 2}}
  - {for: 60s, rate: 24, models: {large: 22, small: 2}}
  - {for: 40s, rate: 12, models: {large: 10, small: 2}}
