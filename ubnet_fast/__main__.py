import sys

from ubnet_fast.cli import main

sys.exit(main())
