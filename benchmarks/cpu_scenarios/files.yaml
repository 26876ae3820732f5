version: 1
engine: tiny.yaml
policy:
  objectives:
    - {name: clips, match: {max_audio: 30s}, percentile: 95, within: 1.5s}
    - {name: files, match: {min_audio: 30.001s}, percentile: 95, within: 60s}
  audio: {beams: 1}  # greedy, as direct is
load:
  - {for: 15s, rate: 1.3}
besides:
  - {audio: 4min, every: 10s}  # once, at 5 s
