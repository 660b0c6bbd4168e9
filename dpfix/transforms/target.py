"""The file under check, as rules see it."""

from dpfix.analysis.program import Program
from dpfix.source.files import SourceFile
from dpfix.transforms.rule import Options


class Target:
    def __init__(self, program: Program, source: SourceFile, options: Options) -> None:
        self.program = program
        self.source = source
        self.options = options
