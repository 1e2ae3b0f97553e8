import sys

from pdjax.cli import main

sys.exit(main())
