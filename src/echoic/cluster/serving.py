"""`echoic serve --replicas`: this process is the ingress, and Ray Serve keeps the replicas."""

import logging
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace

from echoic.cluster.connection import absolute, connected, unmarked, with_absolute_paths
from echoic.cluster.replica import Replica
from echoic.cluster.settings import ClusterSettings
from echoic.serve.app import protected
from echoic.serve.models import ModelPlan
from echoic.serve.response_store import ResponseStore
from echoic.serve.run import listening
from echoic.serve.settings import ServerSettings

_HEALTH_SECONDS = 2


def serve_on_ray(
    plans: Sequence[ModelPlan],
    budget: float | None,
    settings: ServerSettings,
    cluster: ClusterSettings,
) -> None:
    plans = [
        replace(plan, source=absolute(plan.source), settings=with_absolute_paths(plan.settings))
        for plan in plans
    ]
    with listening(settings) as run, connected(cluster, [p.settings for p in plans]) as allotment:
        from ray import serve

        from echoic.cluster.fleet import Fleet, TicketRouter
        from echoic.cluster.ingress import Ingress

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # Ray's own would leave the replicas.
        quiet = {"log_level": "ERROR", "enable_access_log": False}
        logging.getLogger("ray.serve").disabled = True
        serve.start(proxy_location="Disabled", logging_config=quiet)
        deployment = serve.deployment(
            Replica,
            num_replicas=cluster.replicas,
            ray_actor_options=allotment.options,
            max_ongoing_requests=2 * settings.max_queue_size + 64,  # The ingress is the bound.
            max_constructor_retry_count=cluster.replicas,
            health_check_period_s=_HEALTH_SECONDS,
            logging_config=quiet,
            request_router_config=serve.config.RequestRouterConfig(
                request_router_class=TicketRouter
            ),
        )
        behind = replace(settings, api_key=None, allowed_origins=())
        # A server that was killed leaves its replicas, and the next on its port replaces them.
        name = f"echoic-{socket.gethostname()}-{settings.port or id(plans)}"
        try:
            try:
                application = deployment.bind(plans, budget, behind, allotment)
                handle = serve.run(application, name=name, route_prefix=None)
            except RuntimeError as error:
                status = serve.status().applications.get(name)
                causes = [own.message for own in status.deployments.values()] if status else []
                raise unmarked("\n".join([str(error), *causes])) from None
            ingress = Ingress(Fleet(handle), ResponseStore(settings))
            run(protected(ingress, settings), [own for plan in plans for own in plan.names])
        finally:
            serve.delete(name)
