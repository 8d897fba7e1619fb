"""From tuples of global ranks to process groups."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from normfuse.comm.rendezvous import Rendezvous
from normfuse.compat.liveness import is_alive, when_destroyed

Group = tuple[int, ...]

SET_UP_TIMEOUT = 600.0


def _default_backends() -> list[str]:
    """Those of the world's group, and gloo for CPU tensors."""
    pairs = dist.get_backend_config().split(",")
    return sorted({"gloo", *(pair.split(":")[1] for pair in pairs)})


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ProcessGroupManager:
    """Maps (backend name, Group) to a process group, until that is destroyed."""

    def __init__(self) -> None:
        self._groups: dict[Group, dict[str, dist.ProcessGroup]] = {}

    def _forget(self, group: Group, pg: dist.ProcessGroup) -> None:
        self._groups[group] = {name: it for name, it in self._groups[group].items() if it is not pg}

    def _alive(self, group: Group) -> dict[str, dist.ProcessGroup]:
        known = self._groups.get(tuple(group), {})
        return {name: pg for name, pg in known.items() if is_alive(pg)}

    def init_process_group(self, group: Group, backend: str | Sequence[str] | None = None) -> None:
        """Make the process groups of `group`. Every rank of the world calls, each with its own."""
        if not dist.is_initialized() or dist.group.WORLD is None:
            raise RuntimeError("call torch.distributed.init_process_group first")
        names = [backend] if isinstance(backend, str) else backend or _default_backends()
        missing = [(name, group) for name in names if not self.has_process_group(name, group)]
        own = [(name, ranks) for ranks in self._groups for name in self._alive(ranks)]
        # torch needs every rank to make every group, in one order.
        reports = Rendezvous(dist.group.WORLD).exchange((missing, own), SET_UP_TIMEOUT)
        wanted = sorted({(name, tuple(ranks)) for request, _ in reports for name, ranks in request})
        held = [{(name, tuple(ranks)) for name, ranks in pairs} for _, pairs in reports]
        world = range(dist.get_world_size())
        for _, ranks in wanted:
            if not ranks or list(ranks) != [rank for rank in world if rank in ranks]:
                raise ValueError(
                    f"a group is {ranks}, but must hold ascending ranks from 0 to {world[-1]}"
                )
        for name, ranks in wanted:
            if any((name, ranks) not in held[member] for member in ranks):
                made = dist.new_group(list(ranks), backend=name)
                if dist.get_rank() in ranks:
                    self.register_process_group(name, ranks, made)

    def register_process_group(
        self,
        backend: str,
        group: Group,
        pg: dist.ProcessGroup | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
    ) -> None:
        """Hand over a process group. `process_group` is TokenSpeed's name for `pg`."""
        pg = process_group if pg is None else pg
        if not isinstance(pg, dist.ProcessGroup):
            raise TypeError("pg must be a process group that this process belongs to")
        ranks = tuple(dist.get_process_group_ranks(pg))
        if ranks != tuple(group):
            raise ValueError(f"group is {tuple(group)}, but the process group holds {ranks}")
        self._groups.setdefault(ranks, {})[backend] = pg
        when_destroyed(pg, lambda: self._forget(ranks, pg))

    def has_process_group(self, backend: str, group: Group) -> bool:
        return backend in self._alive(group)

    def get_process_group(self, backend: str, group: Group) -> dist.ProcessGroup:
        if not self.has_process_group(backend, group):
            raise KeyError(
                f"this rank has no {backend} process group of {tuple(group)}: call "
                "process_group_manager.init_process_group on every rank first"
            )
        return self._groups[tuple(group)][backend]

    def for_device(self, group: Group, device: torch.device) -> dist.ProcessGroup:
        """The group's process group that best suits tensors on the device.

        The group of all ranks needs no setting up, as the world's own process group can serve it.
        """
        best = "nccl" if device.type == "cuda" else "gloo"
        pg = self._groups.get(tuple(group), {}).get(best)
        if pg is not None and is_alive(pg):
            return pg
        if known := self._alive(group):
            return next(iter(known.values()))
        world = dist.group.WORLD
        if world is not None and tuple(group) == tuple(range(world.size())):
            return world
        return self.get_process_group(best, group)

    def get_device_process_group(self, group: Group) -> dist.ProcessGroup:
        """That for the GPU, or for the CPU if there is none."""
        return self.for_device(group, default_device())


process_group_manager = ProcessGroupManager()
