"""Ranks and their collectives, the heartbeat, pre-emption and the work queue."""
