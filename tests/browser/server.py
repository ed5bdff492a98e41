"""A real Jupyter server on loopback, with a home of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}

_WITHOUT_WORKBENCH = """
import sys
sys.modules["workbench"] = None
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()
"""
BARE_KERNEL = {
    "argv": [sys.executable, "-c", _WITHOUT_WORKBENCH, "-f", "{connection_file}"],
    "display_name": "Bare",
    "language": "python",
}


@contextmanager
def serving(home, application="jupyterlab"):
    root = shutil.copytree(NOTEBOOKS, home / "root")
    for plugin, values in SETTINGS.items():
        file = home / "settings" / f"{plugin}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    bare = home / "data" / "kernels" / "bare" / "kernel.json"
    bare.parent.mkdir(parents=True)
    bare.write_text(json.dumps(BARE_KERNEL))
    folders = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    environment = os.environ | {name: str(home / folder) for name, folder in folders.items()}
    # Torch's threads spin while they wait for a core, and the browser needs one.
    environment["OMP_NUM_THREADS"] = "1"
    command = [
        sys.executable,
        "-m",
        application,
        "--no-browser",
        "--allow-root",
        "--expose-app-in-browser",
    ]
    command += ["--ip=127.0.0.1", "--LabApp.extension_manager=readonly"]
    with socket.socket() as probe:  # Two servers that start together would both take 8888.
        probe.bind(("127.0.0.1", 0))
        command.append(f"--port={probe.getsockname()[1]}")
    with (home / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=root, env=environment, stdout=log, stderr=log)
    try:
        # The server writes this page once it listens.
        deadline = time.monotonic() + 90
        while not list(home.glob("runtime/jpserver-*-open.html")):
            assert process.poll() is None, (home / "log").read_text()
            assert time.monotonic() < deadline, "JupyterLab did not start."
            time.sleep(0.2)
        yield json.loads(next(home.glob("runtime/jpserver-*.json")).read_text())
    finally:
        process.terminate()
        process.wait(60)
