import subprocess
import sys

import pytest

from tests.report.synthetic_runs import write_run
from tests.support import slow

CHECK = """
import sys
from melrl.cli import main
try:
    assert main(sys.argv[1:]) == 0
finally:
    assert "torch" not in sys.modules, "torch was imported"
"""


@pytest.mark.parametrize(
    "arguments",
    ["--help", "data arithmetic", "grade responses.jsonl", "export --help", slow("compare run --out report")],
)
def test_commands_without_a_model_do_not_import_torch(arguments, tmp_path):
    (tmp_path / "responses.jsonl").write_text('{"gold": "1/2", "response": "\\\\boxed{0.5}"}\n')
    write_run(tmp_path / "run", steps=0, samples=0, benchmarks={"quiz": 1})
    result = subprocess.run(
        [sys.executable, "-c", CHECK, *arguments.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout
