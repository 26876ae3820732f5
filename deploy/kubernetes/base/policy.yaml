# docs/policy.md has every key. Running pods take up a change without a restart.
version: 1
order: adaptive
max_wait: 120s

# These fit the pod's 4 GiB of memory and 8 GiB of disk, which the defaults can outgrow.
# Change them and the pod's resources together; docs/limits.md has the sum.
uploads:
  max_open: 1024
  max_memory: 256MiB
  max_decoded: 1GiB
  max_spool: 8GiB
realtime:
  max_connections: 100
  max_buffered: 120s
