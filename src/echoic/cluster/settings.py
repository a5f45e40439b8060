"""What an operator can set for a cluster, and the fixed limits."""

from dataclasses import dataclass

MOST_ATTEMPTS = 2
"""A request that kills its replica may kill so many."""
REPLICA_WAIT_SECONDS = 60.0
"""For which a request waits for a replica that can take it, such as a restarted one."""
STATUS_WAIT_SECONDS = 3.0


@dataclass(frozen=True)
class ClusterSettings:
    replicas: int
    address: str | None = None
    dashboard: bool = False
