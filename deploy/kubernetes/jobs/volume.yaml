apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shortcue-state
spec:
  accessModes: [ReadWriteOnce] # SQLite needs a block device, and not a network file system
  resources:
    requests: { storage: 40Gi } # for jobs.max_size, which is 32GiB by default
