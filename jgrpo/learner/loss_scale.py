"""Dynamic loss scaling, which keeps the backward pass within float16's narrow range."""

from typing import NamedTuple

LOWEST, _HIGHEST = 1.0, 2.0**24
_PATIENCE = 100  # The updates without an overflow after which the scale doubles.


class LossScale(NamedTuple):
    """The loss is multiplied by `value`, and its gradient divided by it. Checkpoints keep both."""

    value: float = 2.0**14  # A power of two, so that scaling rounds nothing.
    streak: int = 0  # The updates since it last changed.

    def after_overflow(self) -> "LossScale":
        return LossScale(max(self.value / 4, LOWEST))  # Each try costs a whole gradient.

    def after_update(self) -> "LossScale":
        if self.streak + 1 < _PATIENCE:
            return LossScale(self.value, self.streak + 1)
        return LossScale(min(2 * self.value, _HIGHEST))
