import sys

from arm_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
