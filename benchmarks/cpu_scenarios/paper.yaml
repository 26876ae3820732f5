version: 1
engine: tiny.yaml
policy:
  objectives:
    - {name: median, percentile: 50, within: 1.2s}
    - {name: tail, percentile: 90, within: 9.5s}
load:
  - {requests: 3, rate: 3.3, scored: false}
  - {for: 1s, rate: 0, scored: false}
  - {requests: 40, rate: 3.3}
