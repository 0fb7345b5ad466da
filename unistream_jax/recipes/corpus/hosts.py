"""The hosts of a launched job, as the crew that makes a data set."""

import jax

from unistream_jax.recipes.corpus.parts import Crew
from unistream_jax.train import hosts


class Hosts(Crew):
    on_leader = staticmethod(hosts.on_leader)
    on_each = staticmethod(hosts.on_each)

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
