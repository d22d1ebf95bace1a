"""The command line as a spark-submit job: spark-submit deploy/job.py train DATA --label COLUMN --out MODEL"""

import sys

from sparktrain.cli.main import main

if __name__ == "__main__" and (code := main()):
    sys.exit(code)  # Some platforms count any SystemExit as a failure, even that of 0.
