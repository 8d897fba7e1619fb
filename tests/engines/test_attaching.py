"""When a plug-in must stay out, on made-up engines."""

import logging
import subprocess
import sys
from importlib.metadata import entry_points
from types import ModuleType, SimpleNamespace

import pytest

from normfuse.engines import attach

GROUPS = {"vllm": "vllm.general_plugins", "sglang": "sglang.srt.plugins"}
KNOWN = {"vllm": "0.35.0+cu129", "sglang": "1.0.1"}


def load(engine, monkeypatch, version):
    monkeypatch.setenv("NORMFUSE_PLUGIN", "1")
    monkeypatch.setattr(attach, "version", lambda _: version)
    (entry,) = entry_points(group=GROUPS[engine], name="normfuse")
    entry.load()()


@pytest.fixture
def made_up(monkeypatch):
    """made_up(name, **attributes) adds a module, and the packages above it."""

    def add(name, **attributes):
        parts = name.split(".")
        for path in (".".join(parts[:count]) for count in range(1, len(parts) + 1)):
            monkeypatch.setitem(sys.modules, path, sys.modules.get(path) or ModuleType(path))
        vars(sys.modules[name]).update(attributes)

    return add


@pytest.mark.parametrize("value", ["", "0"])
def test_switched_off_they_import_nothing(value, monkeypatch):
    monkeypatch.setenv("NORMFUSE_PLUGIN", value)
    script = f"""
import sys
from importlib.metadata import entry_points
for group in {list(GROUPS.values())}:
    (entry,) = entry_points(group=group, name="normfuse")
    entry.load()()
print(*{{"normfuse", "torch", "tvm_ffi"}} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "\n"


def test_another_value_is_an_error(monkeypatch):
    monkeypatch.setenv("NORMFUSE_PLUGIN", "yes")
    (entry,) = entry_points(group=GROUPS["vllm"], name="normfuse")
    with pytest.raises(ValueError, match="NORMFUSE_PLUGIN is 'yes', but must be 1, 0 or empty"):
        entry.load()()


@pytest.fixture
def wrapper(made_up):
    kind = type("WorkerWrapperBase", (), {"init_device": lambda self: None})
    made_up("vllm.v1.worker.worker_base", WorkerWrapperBase=kind)
    return kind


@pytest.mark.parametrize("engine", GROUPS)
def test_an_unknown_version_is_left_as_it_is(engine, wrapper, monkeypatch, caplog):
    before = wrapper.init_device
    load(engine, monkeypatch, "9.9.9")
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert f"leaves {engine} as it is: its version is 9.9.9" in record.getMessage()
    assert wrapper.init_device is before


def test_a_vllm_that_lacks_a_target_gets_no_hook(wrapper, monkeypatch, caplog):
    load("vllm", monkeypatch, KNOWN["vllm"])
    names = "load_model", "compile_or_warm_up_model", "execute_model", "sample_tokens", "get_model"
    for count, missing in (1, "no compile_or_warm_up_model"), (5, "cannot import name 'envs'"):
        one, methods = wrapper(), dict.fromkeys(names[:count], print)
        one.worker = SimpleNamespace(**methods)
        one.init_device()
        assert vars(one.worker) == methods
        assert "leaves vllm as it is" in caplog.messages[-1] and missing in caplog.messages[-1]


def test_an_sglang_that_lacks_a_target_gets_no_hook(made_up, monkeypatch, caplog):
    registered, runner = [], SimpleNamespace(load_model=print, forward=print)
    registry = SimpleNamespace(register=lambda *hook: registered.append(hook))
    made_up("sglang.srt.plugins.hook_registry", HookRegistry=registry)
    made_up("sglang.srt.model_executor.model_runner", ModelRunner=runner)
    load("sglang", monkeypatch, KNOWN["sglang"])
    assert registered == []
    assert "sglang.srt.layers.qk_norm.apply_qk_norm_rope is not found" in caplog.text


STUCK = """
import logging, time, torch, torch.distributed as dist, normfuse
from normfuse.engines import lost_ranks
lost_ranks.POLL_SECONDS, lost_ranks.GRACE_SECONDS = 0.05, 0.5
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
comm = lost_ranks.EngineCommunicator(None, max_tokens=1, hidden=8, device="cpu")
lost_ranks.watch(comm, logging.getLogger())
comm.abort()
if {checks}:
    try:
        lost_ranks.check()
    except normfuse.CollectiveError:
        pass
time.sleep(2)
"""


@pytest.mark.parametrize("checks", [False, True])
def test_a_process_that_never_hears_of_a_failure_is_ended(checks):
    command = [sys.executable, "-c", STUCK.format(checks=checks)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == (0 if checks else 1)
    assert ("stuck after a collective failed: rank 0 aborted" in ended.stderr) != checks
