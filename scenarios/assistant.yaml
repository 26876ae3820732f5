# Voice commands and dictation on a current GPU, with two rushes, beside calls that are due in hours.
version: 1
engine: current
policy:
  objectives:
    - {name: commands, match: {max_audio: 3s}, percentile: 95, within: 500ms}
    - {name: dictation, match: {min_audio: 3.001s, max_audio: 2min}, percentile: 95, within: 3s, per_audio_second: 0.05s}
    - {name: calls, match: {min_audio: 121s}, percentile: 99, within: 6h}
# Half are commands. The rest follow one dictation service's percentiles: 6 s at P50, and 27 s at P90.
durations: [1s, 1.2s, 1.4s, 1.6s, 1.8s, 2s, 2.2s, 2.4s, 2.6s, 3s, 3.5s, 4s, 4.5s, 5s, 6s, 7s, 10s, 13s, 20s, 43s]
load:
  - repeat: 2
    load:
      - {for: 20s, rate: 30}
      - {for: 10s, rate: 60}
besides:
  - {audio: 10min, count: 20}
