import sys

from unistream_jax.cli.main import program

sys.exit(program())
