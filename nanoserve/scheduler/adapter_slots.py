"""Which LoRA adapter lies in which of the device's slots. Consulted on admission only."""

from collections.abc import Iterable

from nanoserve.scheduler.request import Request
from nanoserve.scheduler.schedule_batch import ScheduleBatch


class AdapterSlots:
    def __init__(self, num_slots: int) -> None:
        # Each slot's adapter digest, the least recently used first.
        self.holding: dict[int, bytes | None] = dict.fromkeys(range(num_slots))

    def assign(self, request: Request, running: Iterable[Request], batch: ScheduleBatch) -> bool:
        """Give the request its adapter's slot, or an idle one. False if all are in use."""
        assert request.adapter is not None
        digest, busy = request.adapter.digest, {other.lora_slot for other in running}
        slots = [slot for slot, held in self.holding.items() if held == digest]
        slots += [slot for slot in self.holding if slot not in busy]
        if not slots:
            return False
        request.lora_slot = slot = slots[0]
        if self.holding.pop(slot) != digest:
            batch.new_adapters[slot] = request.adapter
        self.holding[slot] = digest
        return True
