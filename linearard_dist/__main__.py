import sys

from linearard_dist.imports import safe_path

if __name__ == "__main__":
    sys.path[:] = safe_path()
    from linearard_dist.cli import main

    main()
