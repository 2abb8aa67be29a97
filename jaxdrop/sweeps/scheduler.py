"""Many jobs on all devices, a bounded slice of work at a time.

Between slices a finished job gives up its lane, so a stiff one holds up no other. On several
machines every process runs the same schedule, and computes the lanes of its own devices.
"""

import collections
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdrop.numerics.calls import Split, jitted, make_room
from jaxdrop.numerics.stages import Job, Request

_LANES = PartitionSpec("lanes")
# Jobs under way for each lane. More give batches of more equal cost, and lose more to a kill.
_JOBS_PER_LANE = 6


@functools.cache
def _compiled(kernel: Callable[..., Any], mesh: Mesh, lanes: int, static: Any) -> Callable:
    def lane(inputs: Split) -> Split:
        return jitted(kernel)(Split.of((inputs.joined(), {})))

    def device(inputs: Split) -> Split:
        if lanes > 1:
            return jax.vmap(lane)(inputs)
        # A batch, even of one, would run both sides of every branch.
        return jax.tree.map(lambda x: x[None], lane(jax.tree.map(lambda x: x[0], inputs)))

    # Under shard_map each device has its own loops; a sharded vmap would synchronise them.
    return jax.jit(
        jax.shard_map(device, mesh=mesh, in_specs=_LANES, out_specs=_LANES, check_vma=False)
    )


class Scheduler:
    """All devices, each with `lanes` lanes under `vmap`."""

    def __init__(self, lanes: int) -> None:
        self.mesh, self.lanes = Mesh(np.array(jax.devices()), ("lanes",)), lanes
        self.slots = lanes * self.mesh.size

    def _map(self, requests: list[Request]) -> list[Any]:
        inputs = [Split.of(request.arguments) for request in requests]
        padded = inputs + inputs[:1] * (self.slots - len(inputs))

        def spread(*leaves: Any) -> jax.Array:
            stacked, sharding = np.stack(leaves), NamedSharding(self.mesh, _LANES)
            return jax.make_array_from_callback(stacked.shape, sharding, stacked.__getitem__)

        kernel = _compiled(requests[0].kernel, self.mesh, self.lanes, inputs[0].rest)
        outputs = jax.block_until_ready(kernel(jax.tree.map(spread, *padded)))
        make_room()
        if jax.process_count() > 1:
            outputs = multihost_utils.process_allgather(outputs, tiled=True)
        outputs = jax.device_get(outputs)
        return [
            jax.tree.map(lambda x, i=i: x[i, ...], outputs).joined() for i in range(len(inputs))
        ]

    def complete(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """What each job returns, as they finish. Jobs' arguments must agree in their shapes."""
        jobs, waiting, kinds = iter(jobs), dict[Job, Request](), dict[Job, Any]()

        def wait(job: Job, request: Request) -> None:
            waiting[job], kinds[job] = request, (request.kernel, Split.of(request.arguments).rest)

        while True:
            for job in itertools.islice(jobs, _JOBS_PER_LANE * self.slots - len(waiting)):
                wait(job, next(job))
            if not waiting:
                return
            batches = collections.defaultdict(list)
            for job in waiting:
                batches[kinds[job]].append(job)
            batch = max(batches.values(), key=len)
            batch = sorted(batch, key=lambda job: waiting[job].cost)[: self.slots]
            for job, result in zip(batch, self._map([waiting[job] for job in batch]), strict=True):
                try:
                    wait(job, job.send(result))
                except StopIteration as end:
                    del waiting[job], kinds[job]
                    yield end.value


def from_first_process(produce: Callable[[], Any]) -> Any:
    """`produce()` on process 0, passed to the others as JSON. So is a fault, or they would hang."""
    if jax.process_count() == 1:
        return produce()
    message: dict[str, Any] = {}
    if jax.process_index() == 0:
        try:
            message = {"value": produce()}
        except (ValueError, OSError) as fault:
            message = {"fault": str(fault)}
    text = np.frombuffer(json.dumps(message).encode(), np.uint8)
    length = int(multihost_utils.broadcast_one_to_all(np.int32(len(text))))
    text = multihost_utils.broadcast_one_to_all(np.resize(text, length))
    message = json.loads(np.asarray(text, np.uint8).tobytes())
    if "fault" in message:
        raise ValueError(message["fault"])
    return message["value"]
