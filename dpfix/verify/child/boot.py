"""The child's entry point, run by path in an environment that need not have dpfix.

Usage: python boot.py FOLDER, for one job, or python boot.py REQUESTS_FD REPLIES_FD, for many.
"""

import os
import sys
from types import ModuleType

if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    # Expose dpfix alone: its neighbours in site-packages would shadow the user's own packages.
    package = sys.modules["dpfix"] = ModuleType("dpfix")
    package.__path__ = [os.path.dirname(os.path.dirname(here))]

    from dpfix.verify.child.main import main
    from dpfix.verify.child.server import serve

    main(sys.argv[1] if len(sys.argv) == 2 else serve(*map(int, sys.argv[1:])))
