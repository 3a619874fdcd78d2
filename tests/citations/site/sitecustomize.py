"""Python runs this in each process that a recorded test starts, because its folder is on PYTHONPATH."""

import marked_imports

marked_imports.install()
