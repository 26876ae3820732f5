version: 1
engine: tiny.yaml
policy:
  objectives:
    - {name: median, percentile: 50, within: 1.2s}
    - {name: tail, percentile: 90, within: 9.5s}
load:
  - {requests: 5, rate: 3.3, scored: false}
  - {for: 2s, rate: 0, scored: false}
  - {requests: 60, rate: 3.3}
