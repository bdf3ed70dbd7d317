"""What the calls of a manager's save() have brought for a step, until that step is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchcairn._api.assets import Assets, merged
from torchcairn._api.metrics import Metrics


class Offer(NamedTuple):
    step: int
    metrics: Metrics = None
    metadata: object = None
    assets: Assets = None

    def after(self, earlier: "Offer") -> "Offer":
        """Calls for one step add up, whether or not the first of them was due."""
        if earlier.step != self.step:
            return self
        return Offer(
            self.step,
            _joined(earlier.metrics, self.metrics),
            _joined(earlier.metadata, self.metadata),
            merged(earlier.assets, self.assets),
        )


NOTHING = Offer(-1)


def _joined(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {**earlier, **{key: _joined(earlier.get(key), it) for key, it in later.items()}}
    return earlier if later is None else later
