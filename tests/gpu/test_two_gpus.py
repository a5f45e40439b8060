import signal

import pytest

from support.cluster import ENV, two_nodes
from support.models import tokens
from support.server import command_server

pytestmark = [pytest.mark.gpu, pytest.mark.ray]


def test_two_replicas_on_a_gpu_each_give_the_same_bits(tiny):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with two_nodes("--num-gpus=1") as ray:
        flags = "--device", "cuda", "--replicas", 2, "--ray-address", ray.address
        with command_server(tiny, *flags, env=ENV) as server:
            body = {"prompt": tokens(200), "max_tokens": 50, "seed": 1, "logprobs": 2}
            # Another salt is another prefix, and goes to the replica that has done less.
            replies = [server.post("completions", cache_salt=salt, **body) for salt in "ab"]
            assert server.metric("replicas") == 2
            assert replies[0]["choices"] == replies[1]["choices"]
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(120) == 0
