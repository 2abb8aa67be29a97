import sys

from benchmarks.survey.runner import main

sys.exit(main())
