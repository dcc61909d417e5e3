"""A real Jupyter kernel, on local sockets. As a program, it runs notebooks and gives one answer to their questions.

python tests/kernel.py ANSWER NOTEBOOK...
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path

from jupyter_client import KernelManager


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client, self.questions = manager, client, []

    def execute(self, code, answer=None, interrupt_at=None):
        """Returns the cell's reply and printed text. It presses Stop once that text matches `interrupt_at`."""
        printed = ""

        def on_output(message):
            nonlocal printed, interrupt_at
            printed += message["content"].get("text", "")
            if interrupt_at and re.search(interrupt_at, printed):
                interrupt_at = None
                self.manager.interrupt_kernel()

        def on_question(message):
            self.questions.append(message["content"]["prompt"])
            self.client.input(answer)

        options = dict(output_hook=on_output, stdin_hook=on_question, allow_stdin=answer is not None)
        return self.client.execute_interactive(code, timeout=900, stop_on_error=False, **options)["content"], printed

    def output(self, code, answer=None):
        reply, printed = self.execute(code, answer)
        assert reply["status"] == "ok", printed + "\n".join(reply["traceback"])
        return printed


@contextlib.contextmanager
def kernel(folder):
    with tempfile.TemporaryDirectory() as sockets:
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel")
        manager.start_kernel(cwd=str(folder))
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(60)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def code_cells(path):
    cells = json.loads(Path(path).read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


if __name__ == "__main__":
    for path in map(Path, sys.argv[2:]):
        with kernel(path.parent) as running:
            last = [running.output(cell, sys.argv[1]) for cell in code_cells(path)][-1]
        print(f"{path.name} ran, and asked {len(running.questions)} questions. {last[-200:].strip()}", flush=True)
