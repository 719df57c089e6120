"""`python -m talweg` is the `talweg` command."""

import sys

from talweg.lab.cli import main

sys.exit(main())
