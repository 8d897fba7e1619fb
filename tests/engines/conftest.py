"""Runs an engine's ranks as processes of their own, since its packages are not the tests'."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]
SITE = ROOT / ".toolchains/engines"


@pytest.fixture(scope="session")
def start_python(need):
    """start_python(*arguments, **variables), with the engines on loopback and kept from a GPU."""
    need((SITE / "requirements.txt").exists(), "vLLM and SGLang, which tools/test installs")
    folders = SITE, ROOT / "tests", ROOT / "tools/engines"
    usual = {
        "PYTHONPATH": os.pathsep.join(map(str, folders)), "NORMFUSE_BACKEND": "torch",
        "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }  # fmt: skip
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    offline = ["bash", "-c", 'source "$0" && exec "$@"', ROOT / "tools/engines/offline.sh"]

    def start(*arguments, log, **variables):
        with open(log, "w") as output:
            command = [*offline, sys.executable, *map(str, arguments)]
            return subprocess.Popen(
                command, env=inherited | usual | variables, stdout=output, stderr=output
            )

    return start


@pytest.fixture(scope="session")
def host(start_python, tmp_path_factory, worker_id):
    """host(engine, ranks, *cases) gives what each rank saw. pytest-xdist's workers share a run."""
    base = tmp_path_factory.getbasetemp()

    def run(engine, ranks, *cases):
        folder = (base if worker_id == "master" else base.parent) / f"{engine}-{ranks}"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                folder.mkdir()
                script = Path(__file__).with_name(f"{engine}_host.py")
                caches = dict.fromkeys(["TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"], str(folder))
                processes = [
                    start_python(
                        script, folder, r, ranks, *cases, log=folder / f"{r}.log", **caches
                    )
                    for r in range(ranks)
                ]
                try:
                    all(process.wait(300) == 0 for process in processes)
                finally:
                    for process in processes:
                        process.kill()
        for rank in range(ranks):
            assert (folder / f"{rank}.pt").exists(), (folder / f"{rank}.log").read_text()[-4000:]
        return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(ranks)]

    return run
