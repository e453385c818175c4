"""Which LoRA adapter lies in which of the device's slots. Consulted on admission only."""

from collections.abc import Iterable

from nanoserve.scheduler.request import Request
from nanoserve.scheduler.schedule_batch import ScheduleBatch


class AdapterSlots:
    def __init__(self, max_loras: int) -> None:
        # The digest of the adapter in each LoRA slot, the least recently used first.
        self.digests: dict[int, bytes | None] = dict.fromkeys(range(max_loras))

    def assign(self, request: Request, running: Iterable[Request], batch: ScheduleBatch) -> bool:
        """Give the request its adapter's LoRA slot, or an idle one. False if all are in use."""
        adapter = request.adapter
        assert adapter is not None
        busy = {other.lora_slot for other in running}
        loaded = [slot for slot, digest in self.digests.items() if digest == adapter.digest]
        idle = [slot for slot in self.digests if slot not in busy]
        if loaded:
            request.lora_slot = loaded[0]
        elif idle:
            request.lora_slot = idle[0]
            batch.new_adapters[request.lora_slot] = adapter
        else:
            return False
        del self.digests[request.lora_slot]  # so that it goes to the end
        self.digests[request.lora_slot] = adapter.digest
        return True
