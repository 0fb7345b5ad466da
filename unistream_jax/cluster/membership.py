"""How a process learns its place among the hosts of a job."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from unistream_jax.errors import UserError

COORDINATOR, HOSTS, RANK = "UNISTREAM_COORDINATOR", "UNISTREAM_HOSTS", "UNISTREAM_RANK"


@dataclass(frozen=True)
class Membership:
    coordinator: str
    """`host:port` of rank 0."""
    hosts: int
    rank: int

    def __post_init__(self) -> None:
        address = re.fullmatch(r"\S+:([0-9]{1,5})", self.coordinator)
        if not address or not 0 < int(address[1]) < 2**16:
            raise UserError(f"{COORDINATOR} must have the form host:port, not {self.coordinator!r}")
        if not 0 <= self.rank < self.hosts:
            raise UserError(f"{RANK} must lie in 0..{self.hosts - 1}, not {self.rank}")

    def environment(self) -> dict[str, str]:
        return {COORDINATOR: self.coordinator, HOSTS: str(self.hosts), RANK: str(self.rank)}


def membership(environment: Mapping[str, str]) -> Membership | None:
    """Reads our own variables, or else Vertex AI's. None means a single host."""
    given = [name for name in (COORDINATOR, HOSTS, RANK) if environment.get(name)]
    if not given:
        spec = environment.get("CLUSTER_SPEC")
        return _from_vertex(spec) if spec else None
    if HOSTS in given and _number(environment, HOSTS, least=1) == 1:
        return None
    if missing := [name for name in (COORDINATOR, HOSTS, RANK) if name not in given]:
        raise UserError(f"{given[0]} is set, so {' and '.join(missing)} must be set too")
    hosts, rank = _number(environment, HOSTS, least=1), _number(environment, RANK, least=0)
    return Membership(environment[COORDINATOR], hosts, rank)


def _number(environment: Mapping[str, str], name: str, least: int) -> int:
    text = environment[name]
    if not re.fullmatch(r"[0-9]{1,9}", text) or int(text) < least:
        raise UserError(f"{name} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def _from_vertex(text: str) -> Membership | None:
    """Ranks run through the worker pools in order. The first pool holds the one leader."""
    try:
        spec = json.loads(text)
        pools, task = spec["cluster"], spec["task"]
        addresses = [address for name in sorted(pools) for address in pools[name]]
        if len(addresses) <= 1:
            return None
        rank = addresses.index(pools[task["type"]][task["index"]])
        return Membership(addresses[0], len(addresses), rank)
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"CLUSTER_SPEC does not describe Vertex AI worker pools ({error!r})"
        ) from None
