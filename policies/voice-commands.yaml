# Assistants and push-to-talk: somebody is waiting for each reply, and a late one is of little use.
version: 1

objectives:
  - name: commands
    match: {max_audio: 5s}
    percentile: 95
    within: 1s
  - name: live
    match: {class: live}
    percentile: 95
    within: 1.5s              # from the end of the speech: the hangover, and the second that a command gets
  - name: everything
    percentile: 99
    within: 5s
    per_audio_second: 0.1s    # a 30 s dictation gets 8 s

order: adaptive

# Fail early, while the speaker is still there to try again.
max_wait: 15s
queue:
  max_requests: 1000
  when_full: reject

# If everyone speaks one language, name it. Detection is least reliable on short clips.
# backend:
#   default_language: en
