"""One exchange: the collectives of a manifest, in order, behind the guards of a channel.

The last collective is always an all-reduce whose buffer ends with some scalars and then the checksum.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gradsync._guard.channel import Channel, Pending
from gradsync._guard.checksum import CHECKSUM_SIZE, NOTHING_REPLICATED, ReplicatedValues
from gradsync._guard.manifest import Manifest
from gradsync._torch.profiler import named_range
from gradsync._tree.scalars import Scalar, vector


class Exchange:
    """Making one checks that the ranks agree on `manifest`. It ends in `finish` or `channel.abandon`."""

    def __init__(
        self,
        channel: Channel,
        manifest: Manifest,
        replicated: ReplicatedValues = NOTHING_REPLICATED,
        fingerprints: dict[str, str] | None = None,
    ) -> None:
        self._channel, self._manifest, self._started = channel, manifest, 0
        self._checksum = channel.begin(manifest, replicated, fingerprints)

    def start(self, flat: Tensor) -> Pending:
        """Start the manifest's next collective on `flat`."""
        operation = self._manifest.collectives[self._started][0]
        with named_range(f"start {operation}", self._manifest.call):
            pending: Pending = getattr(self._channel, f"start_{operation}")(flat)
        self._started += 1
        return pending

    def finish(self, flat: Tensor | None = None, scalars: Sequence[Scalar] = ()) -> Tensor:
        """Write `scalars` and the checksum at the end of `flat`, and sum it. Returns the summed scalars.

        No `flat` is needed if the last all-reduce carries nothing else.
        """
        return self.finish_later(flat, scalars)()

    def finish_later(
        self, flat: Tensor | None = None, scalars: Sequence[Scalar] = ()
    ) -> Callable[[], Tensor]:
        """Start what `finish` does. The exchange stays open until the result is called."""
        if flat is None:
            _, size, dtype = self._manifest.collectives[-1]
            flat = torch.empty(size, dtype=dtype, device=self._manifest.device)
        tail = flat[-len(scalars) - CHECKSUM_SIZE :]
        tail.copy_(vector([*scalars, *self._checksum.numbers], flat.dtype, flat.device))
        summed, slot = tail.split_with_sizes([len(scalars), CHECKSUM_SIZE])
        self._checksum.write(slot)
        pending = self._channel.start_all_reduce(flat)

        def finish() -> Tensor:
            with named_range("all_reduce", self._manifest.call):
                pending.wait()
            self._channel.finish(self._checksum, self._manifest, slot)
            return summed

        return finish


def scalars_manifest(
    call: str,
    leaves: Mapping[str, str],
    notes: Mapping[str, str],
    count: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Manifest:
    """The manifest of an exchange that carries `count` scalars and nothing else."""
    collectives = (("all_reduce", count + CHECKSUM_SIZE, dtype),)
    return Manifest(call, leaves, device=device, notes=notes, collectives=collectives)


def barrier_and_compare(
    channel: Channel, call: str, leaves: Mapping[str, str], fingerprints: dict[str, str] | None = None
) -> None:
    """Wait for every rank, and raise unless all have this call, these leaves and these fingerprints.

    With no fingerprints, a call that the ranks have predicted needs no handshake.
    """
    manifest = scalars_manifest(call, leaves, {}, 0, torch.float32, channel.wire_device())
    Exchange(channel, manifest, fingerprints=fingerprints).finish()
    if manifest.device.type != "cpu":  # Under NCCL alone it went by the GPU, whose checksum is read late.
        channel.check_pending()
