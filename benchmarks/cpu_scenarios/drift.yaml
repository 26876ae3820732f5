version: 1
engine: tiny.yaml
policy:
  objectives:
    - {name: commands, match: {max_audio: 5s}, percentile: 95, within: 2s}
    - {name: everything, percentile: 99, within: 10s}
load:
  - {for: 3s, rate: 1.3}
  - {for: 12s, rate: 3.3}
  - {for: 6s, rate: 1.3}
  - {for: 8s, rate: 1.9, clips: long}
  - {for: 6s, rate: 3, clips: short}
  - {for: 7s, rate: 4.3}
