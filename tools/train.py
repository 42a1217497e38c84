"""The same as `arm-plugin train`, at the place where OpenMMLab users look for it."""

import sys

from arm_plugin.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
