"""Runs the control loop and its planner, and keeps what was learned."""
