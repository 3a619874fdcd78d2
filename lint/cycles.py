"""An import-linter contract against cycles between single modules.

The built-in `acyclic_siblings` compares only the children of a package with each other. It misses a module
that imports its own package while that package's `__init__.py` imports the module.
"""

import graphlib

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, output


class AcyclicModules(Contract):
    def check(self, graph: ImportGraph, verbose: bool, **_: object) -> ContractCheck:
        imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["cycle"]))
