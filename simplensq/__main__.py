"""``python -m simplensq``."""

import sys

from simplensq._cli import main

if __name__ == "__main__":
    sys.exit(main())
