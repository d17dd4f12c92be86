"""The contracts in pyproject.toml that import-linter has no type for."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, fields, output


class _ListsProblems(Contract):
    def check(self, graph, verbose):
        problems = list(self.problems(graph))
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check):
        for problem in check.metadata["problems"]:
            output.print_error(problem)


class PublicNamesOnly(_ListsProblems):
    """import-linter sees another package as one module, so this reads the import statements themselves."""

    package = fields.StringField()
    public_modules = fields.ListField(subfield=fields.StringField())
    exempt = fields.StringField()

    def problems(self, graph):
        for module in sorted(graph.find_modules_that_directly_import(self.package)):
            if f"{module}.".startswith(f"{self.exempt}."):
                continue
            for found in graph.get_import_details(importer=module, imported=self.package):
                if found["line_contents"].split()[1] not in self.public_modules:
                    yield f"{module}:{found['line_number']}: `{found['line_contents']}` belongs in {self.exempt}."


class NoCircles(_ListsProblems):
    """Between modules. The built-in `acyclic_siblings` is about packages, which may import each other here."""

    def problems(self, graph):
        try:
            TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in graph.modules}).prepare()
        except CycleError as error:
            yield " imports ".join(reversed(error.args[1]))
