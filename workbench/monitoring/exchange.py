"""Sends messages between the processes of a job, through torch's key-value store.

A collective would hang the job as soon as one process did not take part. Nothing here waits.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

from torch import distributed as dist

from workbench import _torch

# The store takes no message above 8 MB.
_CHUNK = 2**22
# Each process opens its exchanges on a topic in the same order.
_opened: Counter[str] = Counter()


class Exchange:
    """A channel on one topic, between some ranks."""

    def __init__(self, topic: str, ranks: Sequence[int]) -> None:
        self.ranks, self.rank = list(ranks), dist.get_rank()
        # torchrun keeps the store when it restarts its workers.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
        name = sha256(repr((topic, self.ranks, attempt)).encode()).hexdigest()[:16]
        _opened[name] += 1
        store = _torch.default_store()
        # torch's stubs lack half of a store's methods.
        self._store: Any = dist.PrefixStore(f"workbench/{name}/{_opened[name]}", store)  # type: ignore[attr-defined]
        self._store.add("present", 1)

    def is_complete(self) -> bool:
        """Whether all ranks had opened it when the first of them asked."""
        return bool(self.agree("complete", int(self._store.add("present", 0) == len(self.ranks))))

    def agree(self, name: object, proposal: int) -> int:
        """Propose a number, and get the one that any rank proposed first."""
        return int(self._store.compare_set(f"{name}/agreed", "", str(proposal)))

    def post(self, name: object, part: bytes, join: Callable[[list[bytes]], bytes]) -> None:
        """Send this rank's part. The rank that posts last joins the parts for all."""
        self._put(f"{name}/{self.rank}", part)
        if self._store.add(f"{name}/posted", 1) == len(self.ranks):
            self._put(f"{name}/whole", join([self._store.get(f"{name}/{r}") for r in self.ranks]))
            self._store.set(f"{name}/ready", "")

    def take(self, name: object) -> bytes | None:
        """The joined parts, if they are ready. The rank that takes them last deletes them."""
        if not self._store.check([f"{name}/ready"]):
            return None
        whole: bytes = self._store.get(f"{name}/whole")
        if self._store.add(f"{name}/taken", 1) == len(self.ranks):
            for key in (*self.ranks, "agreed", "posted", "whole", "ready", "taken"):
                self._store.delete_key(f"{name}/{key}")
        return whole

    def _put(self, key: str, message: bytes) -> None:
        for start in range(0, len(message), _CHUNK):
            self._store.append(key, message[start : start + _CHUNK])
