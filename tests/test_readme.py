import re
from pathlib import Path

import jax_ane as ane


def test_the_python_examples_run_on_the_device():
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    before = ane.stats()
    exec("\n".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)), {})
    assert (ane.stats() - before).dispatches > 0
