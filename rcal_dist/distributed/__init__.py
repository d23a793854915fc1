"""Ranks, their hardware and collectives, the heartbeat, pre-emption and the work queue."""
