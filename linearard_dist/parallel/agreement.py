"""Ranks that would not compute the same thing are refused by name, before training."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from linearard_dist.errors import InputError


def check_alike(claims: Mapping[str, Mapping[str, Any]]) -> None:
    """`claims` has the facts of each process, by its name. Those that differ from most others are named."""
    for fact in dict.fromkeys(fact for facts in claims.values() for fact in facts):
        values = {who: str(facts.get(fact, "the default")) for who, facts in claims.items()}
        ((usual, _),) = Counter(values.values()).most_common(1)
        if odd := [who for who, value in values.items() if value != usual]:
            typical = next(who for who, value in values.items() if value == usual)
            more = f" So do {len(odd) - 1} more." if odd[1:] else ""
            raise InputError(
                f"{odd[0]} differs in {fact}: it has {values[odd[0]]}, and {typical} has {usual}.{more} "
                "Give every node the same kind of device, environment, recipe and model"
            )
