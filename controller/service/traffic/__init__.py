"""Records the traffic, as a trace and for the report of `mode: observe`."""
