import sys

from unistream_jax.cli.main import main

sys.exit(main())
