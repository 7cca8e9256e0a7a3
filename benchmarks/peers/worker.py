"""An engine in a process of its own, so that thread pools and libraries stay apart. Calls go as JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[2]


class Worker:
    """The script and the package both come from `checkout`."""

    def __init__(self, python: str, script: str, checkout: Path = CHECKOUT, **options: Any) -> None:
        command = [python, str(checkout / "benchmarks" / "peers" / script)]
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        self.python, self.script = python, script
        self.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=variables)
        self.version = self._exchange(options)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._exchange([method, arguments])

    def _exchange(self, message: Any) -> Any:
        print(json.dumps(message), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            sys.exit(f"{self.script} stopped; see its error above.")
        return json.loads(answer)


def serve(engine_class: type) -> None:
    # Whatever the libraries print goes to standard error, clear of the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    engine = engine_class(**json.loads(sys.stdin.readline()))
    print(json.dumps(engine.version), file=answers, flush=True)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), file=answers, flush=True)
