"""What the calls of a manager's save() have brought for a step, until that step is saved."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torchcairn._api.assets import Layer, by_name
from torchcairn._api.metrics import Metrics, detached
from torchcairn._api.saving import check_metadata


class Offer(NamedTuple):
    step: int
    metrics: Metrics = None
    metadata: object = None
    assets: tuple[Layer, ...] = ()

    def after(self, earlier: "Offer") -> "Offer":
        """Calls for one step add up, whether or not the first of them was due."""
        if earlier.step != self.step:
            return self
        return Offer(
            self.step,
            _joined(earlier.metrics, self.metrics),
            _joined(earlier.metadata, self.metadata),
            earlier.assets + self.assets,
        )

    def postponed(self) -> "Offer":
        """After a call that saved nothing. It must not be what fails a later save of its step."""
        if self.metadata is not None:
            check_metadata(self.metadata)
        assets = tuple(Layer(by_name(it.assets), is_optional=True) for it in self.assets)
        return Offer(self.step, detached(self.metrics), copy.deepcopy(self.metadata), assets)


NOTHING = Offer(-1)


def _joined(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, Mapping) and isinstance(later, Mapping):
        return {**earlier, **{key: _joined(earlier.get(key), it) for key, it in later.items()}}
    return earlier if later is None else later
