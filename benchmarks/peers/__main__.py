"""Build the peers' virtual environments, with Python 3.11."""

import re
import subprocess
import venv

from benchmarks.peers import CBFPY, DOJO, HERE, PYTHON, VENV

venv.create(VENV, with_pip=True)
install = [str(PYTHON), "-m", "pip", "install", "--quiet"]
subprocess.run([*install, "-r", str(HERE / "requirements.txt")], check=True)
# Their own pins, such as pygame 2.1.0, have no builds for this Python.
peers = ["safety-gymnasium==1.0.0", "gymnasium-robotics==1.2.2", "omnisafe==0.5.0"]
subprocess.run([*install, "--no-deps", *peers], check=True)

# Python 3.11 refuses an array as a dataclass field's default. Giving it by a factory changes no behaviour.
array_default = re.compile(r"^(    \w+: np\.(?:nd)?array = )((?:COLOR|GROUP)\[.+?\])", re.MULTILINE)
for path in VENV.glob("lib/*/site-packages/safety_gymnasium/**/*.py"):
    source = path.read_text(encoding="utf-8")
    patched = array_default.sub(r"\1__import__('dataclasses').field(default_factory=lambda: \2)", source)
    path.write_text(patched, encoding="utf-8")

for home, packages in (DOJO, ["agentdojo==0.1.35"]), (CBFPY, ["cbfpy==0.1.0", "elastiqp[jax]==0.2.0"]):
    venv.create(home, with_pip=True)
    subprocess.run([str(home / "bin" / "python"), *install[1:], *packages], check=True)
print(f"The peers are in {VENV}")
