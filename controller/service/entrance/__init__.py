"""What a request passes before the queue: its key, its tenant's quotas, and the bounds on uploads."""
