import sys

from sparktrain.cli.main import main

sys.exit(main())
