"""The recipe's `drills` key."""

from typing import Any

from linearard_dist.config.values import Count, Section, Weight


class Drills(Section):
    per_4k: Weight = 24.0
    family: Count = 6
    weight: Weight = 10.0
    first_weight: Weight = 30.0
    text_weight: Weight = 0.0

    @classmethod
    def expand_shorthand(cls, given: Any) -> Any:
        if str(given).lower() == "true":
            return {}
        return {"per_4k": given} if isinstance(given, str | float | int) else given
