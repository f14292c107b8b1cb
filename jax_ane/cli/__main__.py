import sys

from jax_ane.cli import main

sys.exit(main())
