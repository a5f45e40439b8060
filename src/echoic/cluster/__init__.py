"""Serving and batch jobs on Ray. Only the modules that start or join a cluster import it."""

from echoic.cluster.generator import Generator

__all__ = ["Generator"]
