# docs/policy.md has every key. Running pods take up a change without a restart.
version: 1
order: adaptive
max_wait: 120s
