"""The same as `arm-plugin test`, at the place where OpenMMLab users look for it."""

import sys

from arm_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
