# Commands, voice messages and long recordings on one deployment.
# A request counts toward every objective that it matches.
version: 1

objectives:
  - name: commands
    match: {max_audio: 5s}
    percentile: 95
    within: 2s
  - name: live
    match: {class: live}      # counted from the end of the speech, so the hangover is part of it
    percentile: 95
    within: 2s
  - name: clips
    match: {max_audio: 30s}   # all that fits in one Whisper window
    percentile: 95
    within: 6s
  - name: everything
    percentile: 99
    within: 10s
    per_audio_second: 0.05s   # an hour of audio gets 190 s

order: adaptive
max_wait: 2min
