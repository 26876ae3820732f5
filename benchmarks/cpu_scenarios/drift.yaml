version: 1
engine: tiny.yaml
policy:
  objectives:
    - {name: commands, match: {max_audio: 5s}, percentile: 95, within: 2s}
    - {name: everything, percentile: 99, within: 10s}
load:
  - {for: 2s, rate: 1.3}
  - {for: 10s, rate: 3.3}
  - {for: 4s, rate: 1.3}
  - {for: 6s, rate: 1.9, clips: long}
  - {for: 5s, rate: 3, clips: short}
  - {for: 6s, rate: 4.3}
