"""The account of each request: its stages, its log line and its metrics."""
