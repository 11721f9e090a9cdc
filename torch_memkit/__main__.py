import sys

from torch_memkit.cli import main

sys.exit(main())
